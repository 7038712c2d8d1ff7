"""`bufops.precision="fp8"`: which layers it takes, what they compute, and what backward keeps."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.fp8 import distance, rounded_by_rows
from support.graphs import kernels_by_definition, outline, rewrites_only, rewritten, specs_of
from support.kernels import kernels_run, random
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_bufops import explain_with
from torch_bufops.backend.dynamo import Editor
from torch_bufops.backend.options import Options
from torch_bufops.backend.passes.epilogues import candidates
from torch_bufops.backend.passes.fp8 import layers
from torch_bufops.backend.passes.fp8.rewrite import lower_precision
from torch_bufops.backend.report.sites import recording
from torch_bufops.ops.fp8_linear import reference_product
from torch_bufops.ops.fused import fused_gemm

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
FP8 = {"bufops.precision": "fp8"}
SIMULATED = {**FP8, "bufops.simulate": True}


def by_recipe(x, weight, gradient):
    """The result, and the gradients of `x` and of the weight."""
    pairs = (x, weight), (gradient, weight.T), (gradient.T, x.T)
    return [rounded_by_rows(a.detach()) @ rounded_by_rows(b.detach()).T for a, b in pairs]


def compiled(fn, options=FP8, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="bufops", fullgraph=True, options=options, **settings)


def step(fn, tensors, gradient):
    result = fn(*tensors)
    return [result, *torch.autograd.grad(result, tensors, gradient.to(result.dtype))]


def layer_tensors(device="cpu", rows=200):
    return [random(rows, 144, device=device, grad=True), random(144, 144, device=device, grad=True)]


def test_the_kernels_compute_the_recipe(device):
    tensors, gradient = layer_tensors(device), random(200, 144, device=device)
    with kernels_run(device) as names:
        got = step(compiled(lambda x, weight: F.linear(x, weight)), tensors, gradient)
    assert names.count("bufops_scaled_mm") == 3 and names.count("bufops_fp8_cast") == 3
    for ours, wanted in zip(got, by_recipe(*tensors, gradient), strict=True):
        assert distance(ours, wanted) < 0.003  # a rounding to bfloat16; the recipe itself costs 0.04
    assert distance(got[0], reference_product(*tensors)) < 0.003


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, weight: x @ weight.T,
        lambda x, weight: torch.addmm(weight.new_zeros(144), x, weight.T),
        lambda x, weight: F.linear(x.view(4, 50, 144), weight).flatten(0, 1),
    ],
    ids=["matmul", "addmm", "batched"],
)
@pytest.mark.parametrize("lies", ["by rows", "by columns"])
def test_spellings_and_layouts(spelling, lies):
    tensors, gradient = layer_tensors(), random(200, 144)
    if lies == "by columns":
        tensors = [each.detach().T.contiguous().T.requires_grad_() for each in tensors]
    with rewrites_only():
        got = step(compiled(spelling, SIMULATED), tensors, gradient)
    assert max(map(distance, got, by_recipe(*tensors, gradient))) < 0.003
    assert got[2].stride() == tensors[1].stride()


def test_one_graph_serves_every_number_of_tokens():
    fn = compiled(lambda x, weight: F.linear(x, weight), SIMULATED)
    with rewrites_only() as graphs:
        for rows in (40, 64, 7):
            tensors, gradient = layer_tensors(rows=rows), random(rows, 144)
            torch._dynamo.mark_dynamic(tensors[0], 0)
            assert max(map(distance, step(fn, tensors, gradient), by_recipe(*tensors, gradient))) < 0.003
    assert len(graphs) == 2 and not any("_scaled_mm" in outline(each) for each in graphs)


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_under_autocast_parameters_and_gradients_keep_their_type(dtype):
    def layer(x, weight, bias):
        with torch.autocast("cpu", dtype):
            return F.linear(x, weight, bias)

    tensors = [random(*shape, dtype=torch.float32, grad=True) for shape in ((200, 144), (144, 144), (144,))]
    gradient = random(200, 144)
    with rewrites_only() as graphs:
        got = step(compiled(layer, SIMULATED), tensors, gradient)
    product, *gradients = by_recipe(tensors[0].to(dtype), tensors[1].to(dtype), gradient)
    assert max(map(distance, got, [product + tensors[2], *gradients, gradient.double().sum(0)])) < 0.004
    assert [each.dtype for each in got] == [dtype, *[torch.float32] * 3]
    assert dtype not in [each.dtype for each in saved_by(graphs[1])], "no narrow copy of the weight is kept"


def saved_by(backward):
    inputs = backward.graph.find_nodes(op="placeholder")
    return [node.meta["val"] for node in inputs if not node.name.startswith(("tangents", "primals"))]


def spoiled(value, row=3, column=5):
    """A step's results, with one element of the input replaced."""
    (x, weight), gradient = layer_tensors(), random(200, 144)
    x.detach()[row, column] = value
    with rewrites_only():
        got = step(compiled(lambda x, weight: F.linear(x, weight), SIMULATED), [x, weight], gradient)
    return got, step(F.linear, [x.double(), weight.double()], gradient)


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_what_is_not_finite_spoils_what_it_spoils_in_eager(value):
    for ours, eagers in zip(*spoiled(value), strict=True):
        assert torch.equal(ours.isfinite(), eagers.isfinite())
        assert distance(ours[eagers.isfinite()], eagers[eagers.isfinite()]) < 0.05


def test_rows_and_columns_of_zeros_give_zeros():
    (result, _, _), _ = spoiled(0, column=slice(None))
    (_, _, of_weight), _ = spoiled(0, row=slice(None))
    assert not result[3].any() and not of_weight[:, 5].any() and result.isfinite().all() and of_weight.isfinite().all()


def test_an_outlier_channel_costs_the_others_nothing_in_the_weights_gradient():
    (result, _, ours), (exact, _, wanted) = spoiled(1e6, row=slice(None))
    assert distance(result, exact) < 0.05 and distance(ours[:, 6:], wanted[:, 6:]) < 0.05


def test_an_outlier_token_costs_the_others_nothing_in_the_result():
    (ours, _, _), (wanted, _, _) = spoiled(1e6, column=slice(None))
    assert distance(ours[4:], wanted[4:]) < 0.05


class Block(nn.Module):
    def __init__(self, width=128, hidden=320):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up, self.down = (nn.Linear(*sizes) for sizes in ((width, hidden),) * 2 + ((hidden, width),))

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def block_step(fn, block, x, gradient):
    result = fn(x)
    leaves = [x, *(each for each in block.parameters() if each.requires_grad)]
    return [result, *torch.autograd.grad(result, leaves, gradient.to(result.dtype))]


def assert_near_float64(fn, block, device="cpu", rows=200):
    x, gradient = random(rows, 128, device=device, grad=True), random(rows, 128, device=device)
    wide = copy.deepcopy(block).double()
    errors = list(map(distance, block_step(fn, block, x, gradient), block_step(wide, wide, x.double(), gradient)))
    assert 0.03 < max(errors) < 0.08


def test_a_block_keeps_fp8_for_backward_and_gathers_maxima_in_its_epilogues(unforced, monkeypatch):
    block = Block().bfloat16()
    monkeypatch.setattr(candidates, "BARE_MATMUL_FLOPS", 0)
    with rewrites_only() as graphs, mock.patch.multiple(layers, MIN_FLOPS=0, MIN_INTENSITY=1, MIN_COLUMNS=0):
        assert_near_float64(compiled(block), block)
    forward, backward = graphs
    matrices = sorted((str(each.dtype), each.numel()) for each in saved_by(backward) if each.numel() > 320)
    # The two halves of the gate, which its derivative needs; and one copy of each input, padded to 208 tokens.
    assert matrices == [(str(BF16), 200 * 320)] * 2 + [(str(E4M3), 208 * 128), (str(E4M3), 208 * 320)]
    gate = specs_of(forward).split("\n\n")[0]
    assert " n2 " in gate and "row_max" in gate and "column_max" in gate
    assert outline(forward).count("_tile_maxima") == 1 and outline(forward).count("_cast_both_ways") == 2


def test_under_autocast_a_gate_still_forms_and_no_weight_is_copied():
    block = Block()
    with rewrites_only() as graphs, torch.autocast("cpu", BF16):
        compiled(block, SIMULATED)(random(200, 128, dtype=torch.float32, grad=True))
    assert " n2 " in specs_of(graphs[0]) and "_snapshot" not in outline(graphs[0])


def test_without_a_weights_gradient_nothing_is_transposed_or_kept():
    block = Block().bfloat16().requires_grad_(False)
    with rewrites_only() as graphs:
        block_step(compiled(block, SIMULATED), block, random(200, 128, grad=True), random(200, 128))
    assert "_cast_both_ways" not in outline(graphs[0]) and E4M3 not in [each.dtype for each in saved_by(graphs[1])]


def test_a_checkpoint_keeps_only_its_input():
    block = Block().bfloat16()
    with rewrites_only() as graphs:
        assert_near_float64(compiled(lambda x: checkpoint(block, x, use_reentrant=False), SIMULATED), block)
    assert not saved_by(graphs[1]) and "_cast_both_ways" not in outline(graphs[0])


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_block_trains_on_our_kernels(device, dynamic):
    block = Block().to(device, BF16)
    fn = compiled(block, dynamic=dynamic)
    with kernels_run(device) as names:
        for rows in (200, 136)[: 1 + dynamic]:
            assert_near_float64(fn, block, device, rows)
    assert any("silu_backward" in name for name in names) and "bufops_fp8_maxima" in names


def test_layers_that_share_a_launch_read_one_copy_of_their_input():
    def layers(x, *weights):
        return [F.linear(x, each).relu() for each in weights]

    with torch.no_grad():
        _, (graph,) = rewritten(lambda x, *weights: layers(x.exp(), *weights), *random(3, 144, 144), **FP8)
    (call,) = graph.graph.find_nodes(op="call_function", target=fused_gemm)
    assert outline(graph).count("amax") == 1 and specs_of(graph).count("scaled_mm_relu") == 2
    assert not any("\n" in each for each in call.args if isinstance(each, str)), "Inductor prints these in comments"


def test_a_changed_weight_is_quantized_anew():
    fn, (x, weight) = compiled(lambda x, weight: F.linear(x, weight), SIMULATED), layer_tensors()
    with rewrites_only(), torch.no_grad():
        before = fn(x, weight)
        weight.data.mul_(4)
        assert torch.equal(fn(x, weight), 4 * before)


def reasons(fn, *args, **options):
    """By module: why it keeps its precision."""
    with kernels_by_definition(), torch.no_grad():
        report, _ = rewritten(fn, *args, **FP8, **options)
    return {layer.module: layer.reason for layer in report.fp8}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.router, self.head, self.odd = Block(), *(nn.Linear(128, size) for size in (128, 512, 24))

    def forward(self, x):
        x = self.block(x)
        return (self.head(x).float() / 30).tanh(), (self.router(x).sigmoid() + 1).topk(2)[1], self.odd(x).relu()


def test_heads_routers_and_odd_sizes_keep_their_precision():
    found = reasons(Heads().bfloat16(), random(64, 128))
    assert found.pop("head") == found.pop("router") == "it is a head or a router"
    assert "multiples of 16" in found.pop("odd")
    assert found == {"block.gate": "", "block.up": "", "block.down": ""}


@pytest.mark.parametrize(
    ("patterns", "kept"),
    [
        (["down"], {"0.down", "1.down"}),
        ("1, 0.g*", {"0.gate", "1.gate", "1.up", "1.down"}),
        (["*.up", "own"], {"0.up", "1.up"}),
    ],
)
def test_excluded_modules_keep_their_precision(patterns, kept):
    found = reasons(nn.Sequential(Block(), Block()).bfloat16(), random(64, 128), **{"bufops.fp8_exclude": patterns})
    assert {module for module, reason in found.items() if reason} == kept and len(found) == 6


@pytest.mark.parametrize(
    ("rows", "columns", "chosen"),
    [
        (8192, [4096], [True]),
        (256, [14336], [False]),
        (8192, [512], [False]),
        (8192, [4096, 512, 16], [True, True, False]),
    ],
)
def test_small_layers_keep_their_precision_unless_forced(rows, columns, chosen):
    def choose(module, inputs):
        with recording() as record:
            lower_precision(Editor(module), Options(simulate=True, precision="fp8"))
        found.extend(layer.reason for layer in record.fp8)
        return lambda *inputs: [None] * len(columns)

    found, (x, *weights) = [], (torch.empty(lines, 4096, dtype=BF16) for lines in (rows, *columns))
    torch.compile(lambda: [F.linear(x, each).relu() for each in weights], backend=choose, dynamic=False)()
    assert found == ["" if each else "it is too small to gain" for each in chosen]


def test_it_is_off_by_default_and_the_environment_can_turn_it_on(monkeypatch):
    def specs(**options):
        with torch.no_grad():
            return specs_of(rewritten(Block().bfloat16(), random(64, 128), **options)[1][0])

    assert "e4m3" not in specs()
    monkeypatch.setenv("BUFOPS_PRECISION", "fp8")
    assert "e4m3" in specs() and "e4m3" not in specs(**{"bufops.precision": "same"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FP8, "needs a Hopper GPU, and gate runs on cpu"),
        ({"bufops.precision": "fp4"}, "pass 'same' or 'fp8'"),
        ({**FP8, "bufops.fp8_exclude": [1]}, "pass a list of patterns"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(Exception, match=message):
        compiled(Block().bfloat16(), options)(random(64, 128))


def test_explain_gives_each_layers_own_error_and_changes_nothing_twice():
    block, x, calls = Block().bfloat16(), random(64, 128), torch.zeros(())

    def counted(x, block):
        calls.add_(1)
        return checkpoint(block, x, use_reentrant=False)

    report, _ = rewritten(counted, x, block, **FP8, **{"bufops.fp8_exclude": "up"})
    gate, up, down = report.fp8
    normed, weight = block.norm(x).detach(), block.gate.weight.detach()
    wanted = distance(rounded_by_rows(normed) @ rounded_by_rows(weight).T, normed.double() @ weight.double().T)
    assert gate.error == pytest.approx(wanted, rel=0.01) and up.error is None and 0.02 < down.error < 0.06
    assert calls == 1 and "FP8: 2 of 3 linear layers" in str(report) and f"gate: error {gate.error:.1%}" in str(report)


SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "config", "count"),
    [
        ("llama", SMALL | {"num_key_value_heads": 1, "vocab_size": 256, "use_cache": True}, 7),
        ("gpt2", {"n_embd": 128, "n_layer": 1, "n_head": 2, "vocab_size": 512}, 4),
        ("phi3", SMALL | {"num_key_value_heads": 2, "vocab_size": 512, "pad_token_id": 0}, 4),
        ("bert", SMALL | {"vocab_size": 512}, 7),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_hugging_face_models_train_with_all_but_the_head_in_fp8(device, family, config, count):
    model = models.build(family, device, **config).eval()
    inputs, wide = models.inputs_for(model, 2, 36, training=True), copy.deepcopy(model).double()
    with torch.no_grad():
        report = explain_with(model, {"options": FP8}, input_ids=inputs["input_ids"])
    assert [bool(layer.reason) for layer in report.fp8] == [False] * count + [True]
    with kernels_run(device) as names:
        compiled(model)(**inputs).loss.backward()
    wide(**inputs).loss.backward()
    got, wanted = (torch.cat([each.grad.flatten() for each in one.parameters()]) for one in (model, wide))
    assert 0.005 < distance(got, wanted) < 0.1 and "bufops_fp8_cast" in names


@pytest.mark.slow
def test_inference_of_a_llama(device):
    config = SMALL | {"num_hidden_layers": 2, "num_key_value_heads": 1, "hidden_size": 384, "head_dim": 64}
    model = models.build("llama", device, **config | {"intermediate_size": 512, "vocab_size": 256}).eval()
    inputs = models.inputs_for(model, 2, 72, training=False)
    with torch.no_grad(), kernels_run(device) as names:
        got = compiled(model)(**inputs).logits
    assert 0.01 < distance(got, model.double()(**inputs).logits) < 0.12
    assert "bufops_fp8_rows" in names and all(any(word in name for name in names) for word in ("silu", "neg_cat"))


@pytest.mark.slow
def test_inference_of_siblings_behind_a_norm(device):
    def layers(x, *weights):
        normed = F.rms_norm(x, (144,), eps=1e-6)
        return torch.stack([F.linear(normed, weights[0]).relu(), F.linear(normed, weights[1]).relu()])

    tensors = [random(144, 144, device=device) for _ in range(3)]
    with kernels_run(device) as names:
        got = compiled(layers)(*tensors)
    assert distance(got, layers(*(each.double() for each in tensors))) < 0.05
    assert names == ["bufops_fp8_rows", "bufops_fp8_rows", "bufops_scaled_mm_relu_x2"]
