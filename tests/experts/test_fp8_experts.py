"""Experts under `bufops.precision="fp8"`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from expert_layers import CHOSEN, INNER, LAYERS, TOKENS, hugging_face, specs, widen_transformers
from support.fp8 import distance, rounded_by_rows, scaled_grouped_mm_on_the_cpu
from support.graphs import kernels_by_definition, outline, rewrites_only, rewritten
from support.groups import grouped_mm, grouped_product, offsets_of, spans
from support.kernels import kernels_run, random
from test_expert_layers import MODELS, SMALL, saved_bytes
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torch_bufops.backend.dynamo import Editor
from torch_bufops.backend.options import Options
from torch_bufops.backend.passes.epilogues import fuse_epilogues
from torch_bufops.backend.passes.fp8.rewrite import lower_precision
from torch_bufops.backend.report.sites import recording
from torch_bufops.runtime import tuning

FP8 = {"bufops.precision": "fp8"}
SIMULATED = {**FP8, "bufops.simulate": True}
SIZES = [133, 0, 1, 57]
ROWS = sum(SIZES)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def any_dtype(monkeypatch):
    widen_transformers(monkeypatch)


def compiled(fn, options=SIMULATED, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="bufops", fullgraph=True, options=options, **settings)


def step(fn, args, gradient):
    result = fn(*args)
    leaves = [each for each in args if each.requires_grad]
    return [result, *(torch.autograd.grad(result, leaves, gradient.to(result.dtype)) if leaves else ())]


def operands(device="cpu", lies="by columns", rows=ROWS):
    weights = random(len(SIZES), 80, 144, device=device).mT
    weights = weights if lies == "by columns" else weights.contiguous()
    args = random(rows, 144, device=device, grad=True), weights.requires_grad_(), offsets_of(SIZES, device)
    return args, random(rows, 80, device=device)


def by_recipe(x, weights, offsets, gradient):
    """The result, and the gradients of `x` and of the weights."""
    x, weights = x.detach(), weights.detach()
    groups = [(x[rows].T, gradient[rows].T) for rows in spans(offsets)]
    of_weights = [rounded_by_rows(F.pad(a, (0, 1))) @ rounded_by_rows(F.pad(b, (0, 1))).T for a, b in groups]
    pairs = (x, weights.mT), (gradient, weights)
    products = (grouped_product(rounded_by_rows(a), rounded_by_rows(b).mT, offsets) for a, b in pairs)
    return *products, torch.stack(of_weights)


@pytest.mark.parametrize("lies", ["by columns", "by rows"])
def test_all_three_matmuls_follow_the_recipe(lies):
    args, gradient = operands(lies=lies)
    with rewrites_only() as graphs:
        got = step(compiled(grouped_mm), args, gradient)
    assert max(map(distance, got, by_recipe(*args, gradient))) < 0.003
    assert got[2].stride() == args[1].stride() and not got[2][1].any()
    assert [spec.fp8.interval for graph in graphs for spec in specs(graph) if spec.ragged == "k"] == [256]
    assert saved_bytes(graphs[0]) == 0, "backward keeps no copy of an input"


@slow
@pytest.mark.parametrize("lies", ["by columns", "by rows"])
def test_the_kernels_compute_the_recipe(device, lies):
    args, gradient = operands(device, lies)
    with kernels_run(device) as names:
        got = step(compiled(grouped_mm, FP8), args, gradient)
    assert max(map(distance, got, by_recipe(*args, gradient))) < 0.003
    assert names.count("bufops_scaled_grouped_mm") == names.count("bufops_fp8_groups") == 3


def test_what_is_not_finite_spoils_its_own_expert_alone():
    """Rows past the last offset may hold anything."""
    (x, *rest), gradient = operands(rows=200)
    x.detach()[3, 5], x.detach()[ROWS:], gradient[ROWS:] = torch.inf, torch.nan, torch.nan
    with rewrites_only():
        got = step(compiled(grouped_mm), (x, *rest), gradient)
    exact = step(grouped_mm, (x.double(), rest[0].double(), rest[1]), gradient)
    for ours, wanted in ((one[:ROWS], other[:ROWS]) for one, other in zip(got, exact, strict=True)):
        assert torch.equal(ours.isfinite(), wanted.isfinite())
        assert distance(ours[wanted.isfinite()], wanted[wanted.isfinite()]) < 0.05


def test_one_experts_outliers_cost_the_others_nothing():
    (x, *rest), gradient = operands()
    x.detach()[: SIZES[0]] *= 1e8
    with rewrites_only():
        got = step(compiled(grouped_mm), (x, *rest), gradient)
    assert distance(got[2][1:], step(grouped_mm, (x.double(), rest[0].double(), rest[1]), gradient)[2][1:]) < 0.05


def with_master_weights(x, weights, offsets):
    return grouped_mm(x, (weights * 1).to(x.dtype), offsets)


def without_grad(x, weights, offsets):
    with torch.no_grad():
        target = grouped_mm(x, weights, offsets)
    return grouped_mm(x, weights, offsets) * target


def selective(*args):
    def policy(context, op, *_, **__):
        return (
            CheckpointPolicy.MUST_SAVE if "mm" in str(op) or "bufops" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE
        )

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return checkpoint(lambda *args: grouped_mm(*args).tanh(), *args, use_reentrant=False, context_fn=contexts)


def gathered_from_a_large_table(x, weights, offsets):
    index = torch.arange(ROWS) * 2 - ROWS
    return grouped_mm(torch.cat([x, x * 2, x * 3])[index], weights, offsets)


def with_masked_rows(x, weights, offsets):
    index = torch.arange(ROWS) % 50
    table = torch.where(torch.arange(50)[:, None] == 49, torch.nan, x[:50])
    return grouped_mm(table[index].masked_fill(index[:, None] >= 48, 0), weights, offsets)


PROGRAMS = {
    "computed weights": with_master_weights,
    "no_grad": without_grad,
    "a selective checkpoint": selective,
    "a large table": gathered_from_a_large_table,
    "masked rows": with_masked_rows,
    "frozen weights": lambda x, weights, offsets: grouped_mm(x, weights.detach(), offsets) + weights.mean(),
    "no gradient of the rows": lambda x, weights, offsets: grouped_mm(x.detach(), weights, offsets) + x.mean(),
    "slices": lambda x, weights, offsets: F.pad(grouped_mm(x[:, 16:], weights[:, 16:, 32:], offsets), (0, 32)),
    "the same weights twice": lambda x, w, offsets: grouped_mm(
        grouped_mm(grouped_mm(x, w, offsets) / 9, w.mT, offsets), w, offsets
    ),
    "a write to the result": lambda *args: grouped_mm(*args).mul_(2).add_(1),
    "one expert": lambda x, weights, offsets: grouped_mm(x, weights[:1], offsets[-1:]),
}


@slow
@pytest.mark.parametrize("lies", ["by columns", "by rows"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_around_the_matmul(name, lies):
    (x, weights, offsets), gradient = operands(lies=lies)
    weights.detach().div_(12)
    with rewrites_only() as graphs:
        got = step(compiled(PROGRAMS[name]), (x, weights, offsets), gradient)
    assert max(map(distance, got, step(PROGRAMS[name], (x.double(), weights.double(), offsets), gradient))) < 0.09
    assert all(specs(graph) and all(spec.fp8 for spec in specs(graph)) for graph in graphs)


def assert_near_float64(fn, layer, args):
    gradient = random(*args[0].shape, device=args[0].device)
    exact = step(layer, [each.double() for each in args], gradient)
    assert 0.03 < max(map(distance, step(fn, args, gradient), exact)) < 0.09


@pytest.mark.parametrize("name", ["qwen3_moe", *(pytest.param(name, marks=slow) for name in list(LAYERS)[1:])])
def test_a_layer_fuses_and_saves_what_it_does_in_bf16(name):
    layer, args = LAYERS[name](grad=True)
    with rewrites_only() as graphs:
        assert_near_float64(compiled(layer), layer, args)
    (up, down), backward = map(specs, graphs)
    assert up.fp8 and down.fp8 and up.gathered == (0,) and "si" in up.name
    assert sum(not spec.fp8 for spec in backward) == 2 * (name == "gpt_oss"), "only biases are summed in bf16"
    assert any(spec.gathered and spec.ragged == "m" and spec.outputs[-1].axes == "gm" for spec in backward)
    assert not any(word in outline(graph) for graph in graphs for word in ("grouped_mm", "_fp8_offsets"))
    assert saved_bytes(graphs[0]) <= TOKENS * CHOSEN * (2 * 2 * INNER + 56) or "first" in name


@slow
@pytest.mark.parametrize("grad", [False, True], ids=["infers", "trains"])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "titan"])
def test_a_layer_on_our_kernels(device, name, grad):
    layer, args = LAYERS[name](device, grad=grad)
    with kernels_run(device) as names:
        assert_near_float64(compiled(layer, FP8), layer, args)
    assert sum("scaled_grouped_mm" in each for each in names) == (2 + 4 * grad + 2 * (grad and name == "titan"))


@slow
def test_a_gradient_that_is_stored_in_pairs_passes_the_tuners_check():
    layer, args = LAYERS["gpt_oss"](grad=True)
    with rewrites_only():
        compiled(layer)(*args).sum().backward()
        (template,) = {call.args[0] for call in tuning.choose.call_args_list if "bitwise" in call.args[0].subject}
    assert template.agrees(tuning.choose(template))


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "titan"])
def test_any_number_of_tokens(device, name):
    (layer, first), (_, second) = (LAYERS[name](device, grad=True, tokens=tokens) for tokens in (TOKENS, 100))
    fn = compiled(layer, FP8)
    torch._dynamo.mark_dynamic(first[0], 0)
    torch._dynamo.mark_dynamic(first[1], 0)
    with kernels_run(device) as names, torch._dynamo.config.patch(error_on_recompile=True):
        for args in (first, second):
            assert_near_float64(fn, layer, args)
    assert "bufops_fp8_groups" in names


@slow
def test_under_a_checkpoint():
    layer, args = LAYERS["qwen3_moe"](grad=True)
    with rewrites_only() as graphs:
        assert_near_float64(compiled(lambda *args: checkpoint(layer, *args, use_reentrant=False)), layer, args)
    assert saved_bytes(graphs[0]) == 0 and [bool(spec.fp8) for spec in specs(graphs[1])] == [True] * 5


@slow
@pytest.mark.parametrize("skipped", [[], ["fuse_gathers", "route_tokens"]], ids=["all passes", "few passes"])
@pytest.mark.parametrize("loses", [False, True], ids=["wins", "loses"])
def test_tokens_for_other_ranks_whoever_wins_the_race(monkeypatch, loses, skipped):
    monkeypatch.setattr(fuse_epilogues, "_loses", lambda *_: loses)
    layer, args = hugging_face("gpt_oss", grad=True, extra_experts=4)
    with rewrites_only(), scaled_grouped_mm_on_the_cpu() as library:
        assert_near_float64(compiled(layer, {**SIMULATED, "bufops.skip": skipped}), layer, args)
    assert library.call_count == 6 * loses


@pytest.mark.parametrize(
    ("groups", "columns", "options", "reason"),
    [
        (8, 4096, {}, ""),
        (128, 4096, {}, "it is too small to gain"),
        (8, 4104, {}, "multiples of 16"),
        (8, 4096, {"skip": ("fuse_epilogues",)}, "bufops.skip"),
    ],
)
def test_each_expert_needs_rows_enough_to_repay_its_weights(groups, columns, options, reason):
    def choose(module, inputs):
        with recording() as record:
            lower_precision(Editor(module), Options(simulate=True, precision="fp8", **options))
        found.extend(layer.reason for layer in record.fp8)
        return lambda *inputs: [None]

    x, weights = (
        torch.empty(1, 2048, dtype=torch.bfloat16).expand(*sizes, -1) for sizes in ([32768], [groups, columns])
    )
    found, offsets = [], torch.zeros(groups, dtype=torch.int32)
    torch.compile(lambda: F.grouped_mm(x * 2, (weights * 2).mT, offs=offsets), backend=choose, dynamic=False)()
    assert len(found) == 1 and reason in found[0] and bool(reason) == bool(found[0])


def test_explain_gives_the_error_of_all_experts_together():
    (x, weights, offsets), gradient = operands()
    with torch.no_grad():
        report, _ = rewritten(grouped_mm, x, weights, offsets, **FP8)
    wanted = distance(by_recipe(x, weights, offsets, gradient)[0], grouped_mm(x.double(), weights.double(), offsets))
    assert [(each.shape, each.error) for each in report.fp8] == [((ROWS, 80, 144), pytest.approx(wanted, rel=0.01))]


@slow
@pytest.mark.parametrize("name", MODELS)
def test_whole_models_keep_their_routers_and_excluded_experts(name):
    config = getattr(transformers, f"{name}Config")(**SMALL, **MODELS[name])
    model, ids = (
        transformers.AutoModel.from_config(config, dtype=torch.bfloat16).train(),
        torch.randint(96, (1, TOKENS)),
    )
    options = {**FP8, "bufops.fp8_exclude": "1.mlp.experts"}
    with kernels_by_definition():
        report, graphs = rewritten(lambda: model(ids).last_hidden_state, **options)
    reasons = [each.reason for each in report.fp8 if each.module.endswith(".experts")]
    routers = [each.reason for each in report.fp8 if each.module.endswith(("mlp.gate", "mlp.router"))]
    assert reasons == ["", "", *["bufops.fp8_exclude names it"] * 2] and len(routers) == 2 and all(routers)
    assert [sum(bool(spec.fp8 and spec.ragged) for spec in specs(graph)) for graph in graphs] == [2, 4]
