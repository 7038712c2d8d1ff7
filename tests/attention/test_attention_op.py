"""`torch.ops.bufops.attention` against attention written out in PyTorch."""

import pytest
import torch
import triton
from attention_support import FORWARD, check_op, qkv
from support import judge
from support.kernels import kernels_run, random
from torch.utils.flop_counter import FlopCounterMode

from torch_bufops.kernels.attention import plan
from torch_bufops.kernels.attention.problem import Problem
from torch_bufops.kernels.attention.summarize import summarize
from torch_bufops.kernels.attention.template import AttentionTemplate
from torch_bufops.ops.attention import standard_variant
from torch_bufops.ops.attention_fused import forward_operands
from torch_bufops.runtime.tuning import Policy, choose

attention = torch.ops.bufops.attention
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("queries", "keys", "is_causal"),
    [(1, 2, False), (1, 300, False), (450, 450, True), (129, 513, True), (513, 129, True), (64, 700, False)],
)
def test_lengths_with_grouped_queries(device, queries, keys, is_causal):
    check_op(*qkv(device, queries, keys, batch=2, heads=4, key_heads=2, grad=True), is_causal=is_causal)


FEW_KEYS = {
    "one": (70, 1, {}),
    "two": (4, 2, {}),
    "causal": (3, 300, {"is_causal": True}),
    "window of one": (200, 200, {"window": (0, 0)}),
    "padding": (200, 200, {"lengths": [1, 1]}),
    "padding beside a long row": (4, 200, {"lengths": [2, 200]}),
    "capped": (4, 2, {"softcap": 30.0}),
}


@pytest.mark.parametrize("case", [*list(FEW_KEYS)[:-1], pytest.param("capped", marks=slow)])
def test_gradients_with_few_keys(device, case):
    """Where one key takes nearly all the weight, eager's gradients are nearly exact."""
    queries, keys, options = FEW_KEYS[case]
    options, masks = dict(options), []
    if lengths := options.pop("lengths", None):
        masks.append(torch.arange(keys, device=device) < torch.tensor(lengths, device=device).view(2, 1, 1, 1))
    for sharpness in (1, 4, 16):
        q, k, v = qkv(device, queries, keys, batch=2, heads=2, key_heads=1, grad=True)
        q.detach().mul_(sharpness)
        v.detach().add_(3)
        check_op(q, k, v, *masks, **options)


@pytest.mark.parametrize(
    ("size", "value_size"),
    [
        (8, 8),
        (20, 35),
        *(pytest.param(*pair, marks=slow) for pair in [(80, 80), (128, 128), (128, 40), (192, 128), (256, 256)]),
    ],
)
def test_head_sizes(device, size, value_size):
    check_op(*qkv(device, 330, size=size, value_size=value_size, grad=True), is_causal=True)


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"window": (1, 0)},
        {"window": (70, 130)},
        {"window": (100, -1), "is_causal": True},
        {"softcap": 2.0, "is_causal": True},
        {"scale": -0.3},
        {"scale": 0.0},
    ],
    ids=str,
)
def test_options(device, options):
    check_op(*qkv(device, 450, 300, grad=True), **options)  # some windows leave the last rows empty


@slow
def test_float16(device):
    check_op(*qkv(device, 200, dtype=torch.float16, grad=True))


def mask_named(name, device, length=384):
    i, j = torch.arange(length, device=device)[:, None], torch.arange(length, device=device)
    padding = j < torch.tensor([length, 140], device=device).view(2, 1, 1, 1)
    return {
        "padding": padding,
        "padded causal": padding & (j <= i),
        "left padding": padding.flip(-1) & (j <= i),
        "documents": (i // 150 == j // 150),
        "sink and window": (j <= i) & ((j < 4) | (j > i - 50)),
        "for each head": torch.rand(2, 2, length, length, device=device) < 0.5,
        "queries": padding.mT,
        "transposed": (j >= i).mT,
        "bias": random(2, length, length, device=device),
        "lowest float32": torch.where(padding.flip(-1) & (j <= i), 0, torch.finfo(torch.float32).min),
    }[name]


@slow
@pytest.mark.parametrize(
    "name",
    [
        *("padding", "padded causal", "left padding", "documents", "sink and window", "for each head"),
        *("queries", "transposed", "bias", "lowest float32"),
    ],
)
def test_masks(device, name):
    check_op(*qkv(device, 384, batch=2, key_heads=1, grad=True), mask_named(name, device))


@slow
def test_finite_mask_beside_a_window(device):
    check_op(*qkv(device, 384, batch=2), mask_named("lowest float32", device).flip(-1), is_causal=True)


def test_summary_bounds_each_band(device):
    mask = mask_named("padded causal", device)[1:]
    queries, keys = summarize(mask, 384, 384, False, False)[0, 0].split(6)
    assert torch.equal(summarize(mask.expand(2, 3, -1, -1), 384, 384, False, False)[1, 2], torch.cat([queries, keys]))
    assert queries[:, :4].tolist() == [[0, 64, 0, 1], [0, 128, 0, 65], [0, 140, 0, 129], *[[0, 140, 0, 140]] * 3]
    assert keys[:, :4].tolist() == [[0, 384, 64, 384], [64, 384, 128, 384], [128, 384, 0, 0], *[[0, 0, 0, 0]] * 3]
    assert (queries[:, 4].tolist(), keys[:, 4].tolist()) == ([1, 1, 3, 3, 3, 3], [7, 7, 6, 0, 0, 0])


@slow
def test_hidden_blocks_are_never_read(device):
    q, k, v = qkv(device, 384, batch=2)
    mask = mask_named("padded causal", device)
    clean = attention(q, k, v, mask)
    v[1, :, 256:] = torch.nan
    assert torch.equal(attention(q, k, v, mask), clean)


LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "packed": lambda x: torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2),
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2],
    "transposed": lambda x: x.mT.contiguous().mT,
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(device, layout, deterministic):
    def run(q, k, v, gradient):
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        result = attention(*leaves, is_causal=True)
        return result, *torch.autograd.grad(result, leaves, gradient)

    tensors = [LAYOUTS[layout](each) for each in (*qkv(device, 70, batch=2), random(2, 2, 70, 64, device=device))]
    with kernels_run(device) as names:
        assert all(map(torch.equal, run(*tensors), run(*(each.contiguous() for each in tensors))))
    assert FORWARD in names


def test_result_is_laid_out_as_the_query(device):
    q, k, v = qkv(device, 70)
    assert attention(q, k, v).stride() == q.stride()
    assert attention(q.contiguous(), k, v).is_contiguous()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 8, 8), (1, 0, 8), (1, 8, 0)])
def test_empty(device, batch, queries, keys):
    check_op(*qkv(device, queries, keys, batch=batch, grad=True), fused=False)


def test_nan_stays_in_its_row(device):
    q, k, v = qkv(device, 70)
    q[0, 1, 5, 3] = torch.nan
    check_op(q, k, v)


def test_huge_scores_do_not_overflow(device):
    q, k, v = qkv(device, 150)
    check_op(q.round().clamp(-1, 1) * 2.0**40, k.round().clamp(-1, 1), v)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"softcap": 2.0, "window": (3, 1)}], ids=str)
def test_other_devices_run_through_aten(options):
    args = qkv("cpu", 20, 12, key_heads=1, size=8, grad=True)
    check_op(*args, fused=False, **options)
    check_op(*args, random(20, 12, grad=True), fused=False, **options)


def test_strict_names_the_obstacle(monkeypatch):
    monkeypatch.setenv("BUFOPS_STRICT", "1")
    with pytest.raises(RuntimeError, match="need a Hopper GPU"):
        attention(*qkv("cpu", 8))


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: attention(q[0], k, v), "wrong number of dimensions"),
        (lambda q, k, v: attention(q.float(), k, v), "query is torch.float32"),
        (lambda q, k, v: attention(q, k[:, :3], v[:, :3]), "not a multiple of key heads"),
        (lambda q, k, v: attention(q, k, v[:, :, :5]), "key and value differ"),
        (lambda q, k, v: attention(q[..., :8], k, v), "head sizes"),
        (lambda q, k, v: attention(q, k, v, q.new_ones(3, 8)), "must broadcast"),
        (lambda q, k, v: attention(q, k, v, q.new_ones(8, 8).long()), "attn_mask is torch.int64"),
        (lambda q, k, v: attention(q, k, v, softcap=0.0), "softcap is 0"),
        (lambda q, k, v: attention(q, k, v, window=(4,)), r"pass \(left, right\)"),
    ],
)
def test_errors_name_the_cause(place, change, message):
    with pytest.raises(RuntimeError, match=message):
        change(*qkv(place, 8, heads=4))


@slow
def test_opcheck(device):
    with kernels_run(device) as names:
        torch.library.opcheck(attention.default, qkv(device, 70, batch=2, grad=True), {"is_causal": True})
    assert FORWARD in names


def test_export_holds_only_the_public_operator(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, is_causal=True)

    length = {2: torch.export.Dim("length", max=4096)}
    program = torch.export.export(Model(), qkv(device, 70), dynamic_shapes=[length] * 3)
    assert [node.target for node in program.graph.nodes if "bufops" in str(node.target)] == [attention.default]
    args = qkv(device, 90)
    assert torch.equal(program.module()(*args), Model()(*args))


def test_autocast_and_flops(device):
    q, k, v = qkv(device, 70, dtype=torch.float32, grad=True)
    with FlopCounterMode(display=False) as counter:
        with torch.autocast(device, torch.bfloat16):
            result = attention(q, k, v)
        result.sum().backward()
    assert result.dtype == torch.bfloat16 and q.grad.dtype == torch.float32
    assert counter.get_total_flops() == 7 * 2 * 2 * 70 * 70 * 64


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
def test_many_waves_repeat_bit_for_bit(size, deterministic):
    args = qkv("cuda", 1500, batch=4, heads=16, key_heads=4, size=size, grad=True)
    check_op(*args, is_causal=True)
    first, second = (judge.execute(lambda *each: attention(*each, is_causal=True), args).results for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("backward", [False, True])
def test_a_wrong_kernel_is_noticed(device, backward, monkeypatch):
    q, k, v = qkv(device, 150)
    tensors = forward_operands(q, k, v, (), (), heads_inner=True)
    tensors = tensors._replace(gradients=(q, q, k, v) * backward)
    problem = Problem.of(standard_variant(q.dtype, 0.125, None, (None, 0), None)[0], tensors)
    template = AttentionTemplate(problem, Policy(timed=False))
    choice = choose(template)
    assert template.agrees(choice)
    monkeypatch.setattr(plan, "LOG2_E", 1.3)
    assert not template.agrees(choice)


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=slow)])
def test_the_usual_kernels_park_at_most_a_few_scalars(size):
    """Triton 3.9's assembler keeps up to eight values from before the main loops on the stack; 3.6's keeps none."""
    q, k, v = qkv("cpu", 150, size=size)
    tensors = forward_operands(q, k, v, (), (), heads_inner=True)
    variant, _ = standard_variant(q.dtype, 0.125, None, (None, 0), None)
    for gradients in ((), (q, q, k, v)):
        template = AttentionTemplate(Problem.of(variant, tensors._replace(gradients=gradients)), Policy())
        spilled = [each.binary.spilled_bytes for each in template.plan(template.candidates()[0]).launches]
        assert max(spilled) <= (0 if triton.__version__.startswith("3.6") else 32)
