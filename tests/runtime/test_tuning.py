"""The autotuner on the simulator, with a timer that reports whatever times a test sets."""

from dataclasses import replace

import pytest
import torch
from support.graphs import rewrites_only
from support.kernels import kernels_run, random
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_bufops import explain_with
from torch_bufops.backend.passes.epilogues import candidates
from torch_bufops.epilogue.builder import Builder
from torch_bufops.kernels.attention.problem import Problem as AttentionProblem
from torch_bufops.kernels.attention.template import AttentionTemplate
from torch_bufops.kernels.gemm.horizontal import APART, HorizontalTemplate
from torch_bufops.kernels.gemm.problem import Problem
from torch_bufops.kernels.gemm.template import LIBRARY, GemmTemplate
from torch_bufops.ops.attention import standard_variant
from torch_bufops.ops.attention_fused import forward_operands
from torch_bufops.runtime import cache, timing, tuning
from torch_bufops.runtime.launch import Launch, new_route
from torch_bufops.runtime.tuning import Policy
from torch_bufops.runtime.views import View

BF16 = torch.bfloat16
DYNAMIC = Policy(dynamic="m")  # few candidates, so few kernels to compile


class FakeTimer:
    """Runs each contender once. Those in `times` take that long, and the others 10 microseconds."""

    def __init__(self):
        self.times, self.timed = {}, []

    def __call__(self, calls):
        self.timed.append(list(calls))
        for call in calls.values():
            call()
        return {name: self.times.get(name, 10.0) for name in reversed(calls)}  # a timer promises no order


@pytest.fixture(autouse=True)
def timer(monkeypatch, tmp_path):
    fake = FakeTimer()
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})
    monkeypatch.setattr(timing, "timer_for", lambda device: fake)
    return fake


def gemm_tensors(rows):
    return [random(rows, 64), random(128, 64).T, random(rows, 128)]


def gemm(rows=256, policy=DYNAMIC, unfused_bytes=None):
    build = Builder()
    spec = build.finish("doubled", BF16, [(BF16, "mn", [build("mul", build.accumulator(), 2)])])
    views = tuple(View.of(*pair) for pair in enumerate(gemm_tensors(rows)))
    return GemmTemplate(Problem(spec, views, torch.device("cpu")), policy, unfused_bytes)


def attention(backward):
    q, k, v = (random(1, 1, 70, 64) for _ in range(3))
    tensors = forward_operands(q, k, v, (), (), heads_inner=False)._replace(gradients=(q, q, k, v) * backward)
    problem = AttentionProblem.of(standard_variant(BF16, 0.125, None, (None, 0), None)[0], tensors)
    return AttentionTemplate(problem, Policy(), against_sdpa=True)


def test_the_fastest_choice_wins_and_serves_its_bucket_in_later_processes(timer, monkeypatch):
    timer.times[LIBRARY] = 5.0
    assert tuning.choose(gemm()) == LIBRARY
    assert timer.timed == [[*gemm().candidates(), LIBRARY]]
    monkeypatch.setattr(cache, "_entries", {})
    timer.times.clear()
    assert tuning.choose(gemm(rows=200)) == LIBRARY and len(timer.timed) == 1
    assert tuning.launches_needed(gemm()) == list(gemm().plan(LIBRARY).launches)
    assert tuning.choose(gemm(rows=300)) != LIBRARY and len(timer.timed) == 2


def test_a_choice_is_not_shared_with_a_sanitizer(timer, monkeypatch):
    """Its kernels need more shared memory, and are slower."""
    tuning.choose(gemm())
    monkeypatch.setattr(tuning, "sanitizer", lambda: "consan")
    tuning.choose(gemm())
    assert len(timer.timed) == 2


def test_a_wrong_choice_is_passed_over_however_fast(timer, monkeypatch, caplog):
    timer.times[LIBRARY], plan = 5.0, GemmTemplate.plan
    monkeypatch.setattr(
        GemmTemplate, "plan", lambda *args: replace(plan(*args), launches=()) if LIBRARY in args else plan(*args)
    )
    assert tuning.choose(gemm()) == gemm().candidates()[0]
    assert "refused bufops_doubled" in caplog.text


def test_with_no_right_choice_there_is_no_kernel(timer, monkeypatch):
    monkeypatch.setattr(GemmTemplate, "agrees", lambda *_: False)
    for _ in range(2):
        with pytest.raises(tuning.NoKernel, match="differs from the unfused result"):
            tuning.choose(gemm())
    assert len(timer.timed) == 1


def test_a_library_is_no_substitute_for_a_kernel_that_does_not_fit(monkeypatch):
    monkeypatch.setattr(Launch, "fits", property(lambda launch: launch.config.tiling.depth == 1))
    assert gemm().plan(LIBRARY).fits
    with pytest.raises(tuning.TooLarge, match="bufops_doubled"):
        tuning.choose(gemm())


def test_the_baseline_is_timed_beside_the_candidates_and_again_only_if_it_changes(timer):
    timer.times["baseline"] = 12.0
    assert tuning.time_against_baseline(gemm(unfused_bytes=4096)) == (10.0, 12.0) and len(timer.timed) == 1
    assert tuning.time_against_baseline(gemm()) is None
    timer.times["baseline"] = 14.0
    assert tuning.time_against_baseline(gemm(unfused_bytes=8192)) == (10.0, 14.0)
    assert timer.timed[1:] == [[tuning.choose(gemm()), "baseline"]]


def test_an_untimed_policy_takes_the_first_candidate(timer):
    template = gemm(policy=replace(DYNAMIC, timed=False), unfused_bytes=4096)
    assert tuning.choose(template) == template.candidates()[0]
    assert tuning.time_against_baseline(template) is None and not timer.timed


def test_without_memory_a_rule_decides_and_nothing_is_cached(timer, monkeypatch):
    def no_memory(template):
        raise torch.OutOfMemoryError

    timer.times[LIBRARY] = 5.0
    with monkeypatch.context() as patch:
        patch.setattr(GemmTemplate, "scratch", no_memory)
        assert tuning.choose(gemm()) == gemm().candidates()[0]
    assert tuning.choose(gemm()) == LIBRARY


@pytest.mark.parametrize("apart", [False, True])
def test_horizontal_fusion_may_lose_to_separate_launches(timer, apart):
    timer.times[APART] = 5.0 if apart else 20.0
    template, tensors = HorizontalTemplate((gemm(), gemm()), DYNAMIC), gemm_tensors(256) + gemm_tensors(256)
    plan = template.plan(tuning.choose(template))
    with kernels_run("cpu") as names:
        plan.run(new_route(), tensors)
    assert names == (["bufops_doubled"] * 2 if apart else ["bufops_doubled_x2"])
    for a, b, result in (tensors[:3], tensors[3:]):
        torch.testing.assert_close(result, 2 * (a @ b))


@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_attention_is_timed_against_the_sdpa_backend_in_force(timer, backward):
    template, random_state = attention(backward), torch.get_rng_state()
    timer.times = {template.candidates()[-1]: 5.0, "baseline": 6.0}
    assert tuning.time_against_baseline(template) == (5.0, 6.0)
    timer.times["baseline"] = 60.0
    with sdpa_kernel(SDPBackend.MATH), torch.profiler.profile() as trace:
        assert tuning.time_against_baseline(template) == (5.0, 60.0)
    assert "aten::_scaled_dot_product_attention_math" in {event.name for event in trace.events()}
    assert tuning.time_against_baseline(template) == (5.0, 6.0)
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize(("columns", "cold"), [(64, []), (4096, [1])])
def test_weights_are_cold_unless_the_whole_graph_fits_in_the_cache(columns, cold, monkeypatch):
    monkeypatch.setattr(timing, "timer_for", lambda device: None)
    with rewrites_only():
        explain_with(
            lambda x, w: (x @ w).relu(), {"options": {"bufops.simulate": True}}, random(72, 64), random(64, columns)
        )
        (template,) = tuning.choose.call_args.args
    assert list(template.scratch().cold) == cold


@pytest.mark.parametrize(("microseconds", "wins"), [(9.9, False), (9.5, True)])
def test_the_first_candidate_yields_only_to_a_clear_winner(timer, microseconds, wins):
    timer.times[LIBRARY] = microseconds
    assert (tuning.choose(gemm()) == LIBRARY) == wins


@pytest.mark.parametrize("has_room", [True, False])
def test_a_bare_matmul_splits_k_only_below_the_peak_of_memory(timer, unforced, monkeypatch, has_room):
    def program(a, b, wide):
        return (a + ((wide @ wide.T).relu() @ wide).sum().bfloat16() if has_room else a) @ b

    monkeypatch.setattr(candidates, "BARE_MATMUL_FLOPS", 0)
    timer.times["baseline"] = 100.0
    site = explain_with(program, {}, random(128, 8192), random(8192, 64), torch.randn(1024, 8)).sites[-1]
    assert "split-K" in site.tiling if has_room else not site.fused and "peak of memory" in site.reason, site


def test_a_bare_matmul_is_not_offered_the_library_with_an_extra_pass(monkeypatch):
    monkeypatch.setattr("torch_bufops.kernels.gemm.template.LONG_K", 64)
    assert [gemm(policy=Policy(), unfused_bytes=each).alternatives() for each in (0, 1000)] == [[], [LIBRARY]]
