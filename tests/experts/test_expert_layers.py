"""Grouped matmuls and whole expert layers under the backend."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from expert_layers import CHOSEN, INNER, LAYERS, TOKENS, hugging_face, judged_rewrites, specs, widen_transformers
from support import judge
from support.graphs import kernels_by_definition, outline, rewrites_only, rewritten
from support.groups import grouped_mm, offsets_of
from support.kernels import check_fused, random
from torch.utils.checkpoint import checkpoint

from torch_bufops.backend.passes.epilogues import fuse_epilogues

SIZES = [72, 0, 8, 56]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def any_dtype(monkeypatch):
    widen_transformers(monkeypatch)


def left_to_pytorch(*graphs):
    moves = ("_grouped_mm", "index_put", "scatter_add", "index_add", "gather", "index", "index_select")
    nodes = (node for graph in graphs for node in graph.graph.nodes if node.op == "call_function")
    named = (node for node in nodes if getattr(node.target, "overloadpacket", node.target).__name__ in moves)
    return [node for node in named if node.meta["val"].dim() > 1 and node.meta["val"].shape[0] != TOKENS]


def saved_bytes(forward):
    outputs = forward.graph.output_node().args[0][1:]
    return sum(each.meta["val"].numel() * each.meta["val"].itemsize for each in outputs if each.op != "placeholder")


@pytest.mark.parametrize("name", ["qwen3_moe", *(pytest.param(name, marks=slow) for name in list(LAYERS)[1:])])
def test_a_layer_trains(device, name):
    layer, args = LAYERS[name](device, grad=True)
    kernels = [each for each in check_fused(layer, args) if "grouped_mm" in each]
    assert len(kernels) >= 4


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_infers_in_two_kernels(device, name):
    layer, args = LAYERS[name](device)
    assert len([each for each in check_fused(layer, args) if "grouped_mm" in each]) == 2


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "titan", *(pytest.param(name, marks=slow) for name in ("mixtral", "deepseek_v3"))]
)
def test_what_a_layer_fuses_and_saves(monkeypatch, name):
    forward, backward = judged_rewrites(monkeypatch, *LAYERS[name](grad=True))
    assert not left_to_pytorch(forward, backward)
    up, down = specs(forward)
    assert up.gathered == (0,) and up.n_segments == 2 and "silu" in up.name and not down.gathered
    assert all(spec.gathered for spec in specs(backward) if spec.ragged == "k")
    (gate,) = (spec for spec in specs(backward) if spec.ragged == "m" and spec.gathered)
    assert "silu" in gate.name and gate.outputs[-1].axes == "gm", (
        "the gate's and the scores' gradients are not one kernel"
    )
    assert sum(len(each.values) for each in gate.outputs[:-1]) == 3, "the gate's result is no byproduct"
    # The gate's input, and a few numbers for each row.
    assert saved_bytes(forward) <= TOKENS * CHOSEN * (2 * 2 * INNER + 48)


def test_an_interleaved_gate_with_clamps_and_biases(monkeypatch):
    forward, backward = judged_rewrites(monkeypatch, *LAYERS["gpt_oss"](grad=True))
    up, down = specs(forward)
    assert [output.axes for output in up.outputs] == ["mn", "mp"] and (up.gathered, down.gathered) == ((0,), ())
    assert up.inputs[0].axes == down.inputs[0].axes == "bn", "each bias is gathered for each row"
    assert "index_put" not in outline(backward) and sum(spec.ragged == "k" for spec in specs(backward)) == 4
    (gate,) = (spec for spec in specs(backward) if spec.ragged == "m" and spec.gathered)
    tiles = [each.dtype for each in (*gate.inputs, *gate.outputs) if each.axes == "mn"]
    assert tiles == [torch.int32, torch.int32] and gate.outputs[-1].axes == "gm"
    assert saved_bytes(forward) <= TOKENS * CHOSEN * (2 * 2 * INNER + 56)


@pytest.mark.parametrize("columns", [72, pytest.param(330, marks=slow)])
def test_an_interleaved_gate_after_a_dense_matmul(device, columns):
    def gate(x, weight):
        both = F.linear(x, weight)
        return F.silu(both[..., ::2]) * both[..., 1::2]

    args = random(2, 35, 64, device=device), random(columns, 64, device=device, scale=0.2)
    assert check_fused(gate, args) == ["bufops_mm_silu_mul"]


def test_scores_before_the_experts(monkeypatch):
    forward, backward = judged_rewrites(monkeypatch, *LAYERS["titan, scores first"](grad=True))
    assert "_grouped_mm" not in outline(forward) + outline(backward) and not left_to_pytorch(forward)
    assert specs(forward)[0].gathered[0] == 0 and all(spec.gathered for spec in specs(backward) if spec.ragged == "k")


@pytest.mark.parametrize("family", [pytest.param("qwen3_moe", marks=slow), "gpt_oss"])
def test_tokens_for_experts_on_other_ranks(monkeypatch, family):
    layer, args = hugging_face(family, grad=True, extra_experts=4)
    assert (args[1].topk(CHOSEN).indices >= len(args[2])).any()
    assert [len(specs(graph)) for graph in judged_rewrites(monkeypatch, layer, args)] == [2, 4]


@pytest.mark.parametrize("name", ["gpt_oss", pytest.param("titan", marks=slow)])
def test_a_layer_is_right_if_every_kernel_loses(monkeypatch, name):
    """PyTorch's kernel then leaves the rows past the last offset unset."""
    monkeypatch.setattr(fuse_epilogues, "_loses", lambda *_: True)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)
    try:
        layer, args = hugging_face(name, grad=True, extra_experts=4) if name == "gpt_oss" else LAYERS[name](grad=True)
        graphs = judged_rewrites(monkeypatch, layer, args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not any(map(specs, graphs)) and "take_rows" not in " ".join(map(outline, graphs))


SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "vocab_size": 96, "num_attention_heads": 2, "pad_token_id": 0}
SMALL |= {"num_key_value_heads": 2, "intermediate_size": 64, "num_experts_per_tok": 2, "use_cache": False}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 0, "n_group": 4, "topk_group": 2}
MODELS = {
    "Qwen3Moe": {"moe_intermediate_size": 64, "num_experts": 8},
    "Mixtral": {},
    "GptOss": {"num_local_experts": 8},
    "DeepseekV3": {"moe_intermediate_size": 64, "n_routed_experts": 16, **LATENT},
}


@slow
@pytest.mark.parametrize("checkpointed", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", MODELS)
def test_whole_models_with_their_own_routers(name, checkpointed):
    config = getattr(transformers, f"{name}Config")(**SMALL, **MODELS[name])
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    with kernels_by_definition():
        _, (forward, backward) = rewritten(lambda ids: model(ids).last_hidden_state, torch.randint(96, (1, TOKENS)))
    grouped = [[spec for spec in specs(graph) if spec.ragged] for graph in (forward, backward)]
    bias_sums = 4 * (name == "GptOss")  # of which those of the down projections gather
    assert "_grouped_mm" not in outline(forward) + outline(backward) and "topk" not in outline(forward)
    assert outline(forward).count("_counting_sort") == 2 and "histc" not in outline(forward)
    assert [0 in spec.gathered for spec in grouped[0]] == [True, False] * 2
    by_depth = sorted(bool(each.gathered) for each in grouped[1] if each.ragged == "k")
    assert by_depth == [False] * (bias_sums // 2) + [True] * (4 + bias_sums // 2)
    # The final norm's backward may have the last layer's output computed again.
    assert len(grouped[1]) - bias_sums in ((10, 11) if checkpointed else (8,))


def test_under_a_checkpoint(monkeypatch):
    layer, args = LAYERS["qwen3_moe"](grad=True)
    forward, backward = judged_rewrites(monkeypatch, lambda *args: checkpoint(layer, *args, use_reentrant=False), args)
    assert not left_to_pytorch(forward, backward) and saved_bytes(forward) == 0
    assert len(specs(backward)) == 5, "backward needs the first matmul again, and not the second"


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "titan"])
def test_any_number_of_tokens(device, name):
    (layer, first), (_, second) = (LAYERS[name](device, grad=True, tokens=tokens) for tokens in (TOKENS, 100))
    assert len([each for each in check_fused(layer, first, second, dynamic=True) if "grouped_mm" in each]) >= 4


@slow
def test_a_float32_stream_under_autocast(monkeypatch):
    layer, (x, *rest) = LAYERS["qwen3_moe"](grad=True)
    graphs = judged_rewrites(monkeypatch, layer, (x.detach().float().requires_grad_(), *rest), autocast=torch.bfloat16)
    assert not left_to_pytorch(*graphs)


def operands(device="cpu", grad=False):
    return random(136, 64, device=device, grad=grad), random(4, 64, 72, device=device, scale=0.1, grad=grad)


def test_ragged_rows_start_a_region(device):
    def fn(a, b, offsets, residual):
        return F.gelu(grouped_mm(a, b, offsets)) + residual

    args = *operands(device), offsets_of(SIZES, device), random(136, 72, device=device)
    assert "bufops_grouped_mm_gelu_add" in check_fused(fn, args)


def test_a_ragged_depth_starts_a_region(device):
    def fn(a, b, offsets, accumulated, rate):
        return accumulated + rate * grouped_mm(a.T, b, offsets)

    tensors = (random(*shape, device=device) for shape in ((136, 64), (136, 72), (4, 64, 72), (4, 1, 1)))
    a, b, *rest = tensors
    assert "bufops_grouped_mm_mul_add" in check_fused(fn, (a, b, offsets_of(SIZES, device), *rest))


def test_a_grouped_matmul_without_offsets_is_a_bmm(monkeypatch):
    def fn(a, b):
        return (torch.bmm if a.dtype == torch.float64 else F.grouped_mm)(a, b).relu()

    (graph,) = judged_rewrites(monkeypatch, fn, (random(4, 24, 64), operands()[1]))
    assert [spec.ragged for spec in specs(graph)] == [""]


def test_ragged_columns_stay_with_pytorch_and_say_so():
    a, b = operands()
    report, _ = rewritten(lambda: F.grouped_mm(b.mT, a.T, offs=offsets_of(SIZES)).relu())
    assert [(site.fused, site.reason) for site in report.sites] == [
        (False, "a grouped matmul with ragged columns stays with PyTorch")
    ]


def test_a_sum_over_ragged_rows_is_left_to_inductor(monkeypatch):
    def fn(a, b, offsets):
        result = grouped_mm(a, b, offsets).relu()
        return result.sum(0), result.amax(1)

    (graph,) = judged_rewrites(monkeypatch, fn, (*operands(), offsets_of(SIZES)))
    assert sorted(output.axes for output in specs(graph)[0].outputs) == ["gm", "mn"]


def test_matmuls_with_other_offsets_are_neither_a_gate_nor_a_sum(monkeypatch):
    def fn(a, b, c, one, other):
        return grouped_mm(a, b, one) * grouped_mm(a, c, other), grouped_mm(a, c, one) + grouped_mm(a, b, other)

    args = *operands(), operands()[1], offsets_of(SIZES), offsets_of(SIZES[::-1])
    (graph,) = judged_rewrites(monkeypatch, fn, args)
    assert [(spec.k_segments, spec.n_segments) for spec in specs(graph)] == [(1, 1)] * 4


@pytest.mark.parametrize("gather", [lambda x, index: x[index], lambda x, index: x.index_select(0, index % len(x))])
def test_any_index_is_gathered_and_its_gradient_scattered(monkeypatch, gather):
    args = random(20, 64, grad=True), torch.randint(-20, 20, (136,)), operands(grad=True)[1], offsets_of(SIZES)
    graphs = judged_rewrites(monkeypatch, lambda x, index, b, offsets: grouped_mm(gather(x, index), b, offsets), args)
    assert sum(bool(spec.gathered) for graph in graphs for spec in specs(graph)) == 2


def test_an_index_out_of_range_is_refused(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    compiled = judge.compile_fresh(lambda x, index, b, offsets: grouped_mm(x[index], b, offsets), "bufops")
    with rewrites_only(), pytest.raises(IndexError, match="out of bounds"):
        compiled(random(20, 64), torch.full((136,), 20), operands()[1], offsets_of(SIZES))


def test_a_write_to_the_gathered_input_before_backward_changes_nothing(monkeypatch):
    def gradient(fn):
        own = x.clone()
        result = fn(own, index, b, offsets_of(SIZES))
        own.zero_()
        return torch.autograd.grad(result, b, torch.ones_like(result))[0]

    def fn(x, index, b, offsets):
        return grouped_mm(x[index], b, offsets)

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    x, index, b = random(20, 64), torch.randint(20, (136,)), operands(grad=True)[1]
    with rewrites_only() as graphs:
        torch.testing.assert_close(gradient(judge.compile_fresh(fn, "bufops")), gradient(fn))
    assert specs(graphs[1])[0].gathered


@slow
@pytest.mark.parametrize("rows", [136, 0])
def test_a_row_count_that_depends_on_data(device, rows):
    def fn(a, b, offsets):
        count = offsets[-1].item()
        torch._check(count >= 0)
        torch._check(count <= len(a))
        hidden = F.silu(grouped_mm(a[:count] * 2, b, offsets))
        return F.pad(grouped_mm(hidden, b.mT, offsets), (0, 0, 0, len(a) - count))

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        sizes = [SIZES, [8, 16, 0, 32] if rows else [0] * 4]
        calls = [(*operands(device, grad=True), offsets_of(each, device)) for each in sizes]
        assert "bufops_grouped_mm_silu" in check_fused(fn, *calls)
