"""The backend among Inductor's features: caches, options, the user's passes, and the report."""

import gc
import json

import pytest
import torch
import torch.nn.functional as F
from support import judge, models
from support.graphs import rewrites_only
from support.kernels import check_fused, kernels_run, random
from torch._dynamo.utils import counters
from torch._inductor.custom_graph_pass import CustomGraphPass

import torch_bufops
from torch_bufops.backend.passes.epilogues import fuse_epilogues
from torch_bufops.runtime import cache, tuning


def dense(x, w, bias):
    return F.linear(x, w, bias).relu()


def inputs(device="cpu", rows=40):
    return random(rows, 32, device=device), random(48, 32, device=device), random(48, device=device)


def run_fresh(args, **settings):
    """The result, and our kernels that made it."""
    torch.compiler.reset()
    counters.clear()
    with kernels_run(args[0].device) as names:
        result = torch.compile(dense, **{"backend": "bufops", **settings})(*args)
    judge.verdict("dense", result, dense, args)
    return names


def test_cache_hits_and_does_not_leak_into_inductor(device):
    args = inputs(device)
    assert run_fresh(args)
    assert not run_fresh(args, backend="inductor")
    assert run_fresh(args) == ["bufops_addmm_relu"]
    assert counters["inductor"]["fxgraph_cache_hit"] == 1 and not counters["inductor"]["fxgraph_cache_miss"]


@pytest.mark.parametrize("users_pass", [None, list], ids=["alone", "after a user's pass"])
def test_an_input_is_overwritten_only_after_the_matmul_has_read_it(device, users_pass):
    def overwriting(x, w):
        product = x @ w
        x[..., :2] = 0
        return product.tanh()

    with torch._inductor.config.patch(_pre_fusion_custom_pass=users_pass):
        assert check_fused(overwriting, (random(12, 8, device=device), random(8, 8, device=device)))


def test_options_are_part_of_the_cache_key():
    assert run_fresh(inputs(), options={"bufops.simulate": True})
    assert not run_fresh(inputs())


def test_users_pass_runs_first_and_modes_are_accepted(device):
    class Spy(CustomGraphPass):
        def __call__(self, graph):
            seen.extend(str(node.target) for node in graph.nodes)

        def uuid(self):
            return None

    seen = []
    assert run_fresh(inputs(device), options={"post_grad_custom_pre_pass": Spy()})
    assert "aten.addmm.default" in seen
    assert run_fresh(inputs(device), mode="max-autotune-no-cudagraphs")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bufops.simualte": True}, "unknown option 'bufops.simualte'; the options are bufops.simulate"),
        ({"bufops.force": "yes"}, "'bufops.force' is 'yes'; pass True or False"),
        ({"bufops.skip": ["everything"]}, "pass a list of names from .*fuse_epilogues"),
        ({"max_autotun": True}, "Unexpected optimization option max_autotun"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        run_fresh(inputs(), options=options)


def test_bad_switch(monkeypatch):
    monkeypatch.setenv("BUFOPS_FORCE", "maybe")
    with pytest.raises(Exception, match="BUFOPS_FORCE='maybe' is neither on nor off"):
        run_fresh(inputs())


def test_our_exceptions_reach_the_user(monkeypatch):
    monkeypatch.setattr(fuse_epilogues.Finder, "find", lambda *args: 1 / 0)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        torch_bufops.explain(dense, *inputs())


def test_other_devices_get_a_reason(monkeypatch):
    (site,) = torch_bufops.explain(dense, *inputs()).sites
    assert not site.fused and site.reason == "the kernels need a Hopper GPU, and this matmul runs on cpu"
    monkeypatch.setenv("BUFOPS_STRICT", "1")
    with pytest.raises(Exception, match=r"bufops.strict.*need a Hopper GPU"):
        run_fresh(inputs())


def test_explain_covers_backward_and_is_the_same_on_a_warm_cache(device):
    model = torch.nn.ModuleDict({"up": torch.nn.Linear(32, 48, bias=False)}).to(device, torch.bfloat16)
    model.forward = lambda x: model["up"](x).relu()
    x = random(40, 32, device=device)
    torch.compile(model, backend="bufops")(x).sum().backward()
    model.zero_grad()
    report = torch_bufops.explain(model, x)
    assert [(site.phase, site.shape, site.fused) for site in report.sites] == [
        ("forward", (40, 48, 32), True),
        ("backward", (48, 32, 40), True),
    ]
    assert all(site.module.endswith("up") for site in report.sites)
    assert (report.sites[0].fused_us is not None) == (device == "cuda")
    assert report == torch_bufops.explain(model, x)
    assert json.loads(report.to_json())["sites"][0]["kernel"] in str(report)
    assert model["up"].weight.grad is None


@pytest.mark.gpu
def test_cuda_graphs(monkeypatch):
    monkeypatch.setenv("BUFOPS_FORCE", "1")
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(dense, backend="bufops", mode="reduce-overhead")
    for _ in range(4):
        args = inputs("cuda")
        with kernels_run("cuda") as names:
            result = compiled(*args).clone()
        judge.verdict("dense", result, dense, args)
    assert names == ["bufops_addmm_relu"] and not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_tuning_happens_once_for_a_bucket_and_spares_the_random_state(monkeypatch, tmp_path):
    trials = []
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    tune = tuning._tune
    monkeypatch.setattr(tuning, "_tune", lambda template: trials.append(template) or tune(template))
    a, b, state = random(1024, 520, device="cuda"), random(520, 264, device="cuda"), torch.cuda.get_rng_state()
    for rows in range(520, 1024, 40):
        monkeypatch.setattr(cache, "_entries", {})  # as a new process would
        with kernels_run("cuda") as names:
            result = torch.ops.bufops.gemm(a[:rows], b, activation="silu")
        judge.verdict("gemm", result, lambda a, b: F.silu(a @ b), (a[:rows], b))
        assert names
    assert len(trials) == 1 and torch.equal(state, torch.cuda.get_rng_state())


@pytest.mark.gpu
def test_the_unfused_form_may_win(monkeypatch):
    monkeypatch.setattr(tuning, "time_against_baseline", lambda *args: (10.0, 9.0))
    (site,) = torch_bufops.explain(dense, *inputs("cuda")).sites
    assert not site.fused and "unfused form is as fast or faster" in site.reason


def test_no_exception_of_ours_outlives_the_compilation(device, monkeypatch):
    monkeypatch.setattr(tuning, "time_against_baseline", lambda *args: None)

    def model(x, w, labels):
        y = (x @ w).cumsum(0).view(1, 2, 20, 48)
        weights = torch.softmax(y @ y.mT, -1)  # it leaves the graph, so this attention is declined
        return weights @ y, weights, F.cross_entropy((y.float() @ w.float().T).flatten(0, 2), labels, w[:, 0].float())

    args = random(40, 32, device=device), random(32, 48, device=device), torch.zeros(40, device=device).long()
    torch.compiler.reset()
    gc.collect()
    gc.disable()
    try:
        with rewrites_only(), torch._dynamo.config.patch(run_gc_after_compile=False):
            torch.compile(model, backend="bufops")(*args)
        # A traceback holds every caller's frame: the first step's logits, and the state of DDP's optimizer.
        caught = [each for each in gc.get_objects() if issubclass(type(each), Exception) and each.__traceback__]
    finally:
        gc.enable()
    assert not [each for each in caught if each.__traceback__.tb_frame.f_globals["__name__"].startswith("torch_bufops")]


@pytest.mark.slow
def test_fifty_lengths_need_no_more_graphs_than_inductor_and_a_trial_for_each_bucket(device, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    model, graphs, trials = models.build("llama", device, num_hidden_layers=1, vocab_size=256, **sizes).eval(), {}, []
    monkeypatch.setattr(cache, "write_entry", lambda key, value: trials.append(length))
    for backend in ("inductor", "bufops"):
        counters.clear()
        compiled = judge.compile_fresh(model, backend, dynamic=True)
        with torch.no_grad(), kernels_run(device) as names:
            for length in range(70, 120):
                inputs = models.inputs_for(model, 2, length, training=False)
                torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits, atol=0.03, rtol=0.03)
        graphs[backend] = counters["stats"]["unique_graphs"]
    assert len(names) >= 50 and graphs["bufops"] <= graphs["inductor"]
    assert set(trials) <= {70}, "all these lengths share one bucket"
