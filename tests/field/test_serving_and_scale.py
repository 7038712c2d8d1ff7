"""What only a GPU can show: CUDA graphs, threads, scarce memory, thousands of shapes, and tensors beyond 2**31."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from field_support import ATTENTION, ATTENTION_BACKWARD, BF16, LOSS, Inputs, dense, gpu_only, widen
from support import judge

from torch_bufops.runtime import cache

slow = pytest.mark.slow


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def assert_near(got, wanted):
    """Finds wrong rows. Other tests judge rounding."""
    got, wanted = (each.detach().float().reshape(-1, each.shape[-1] if each.dim() else 1) for each in (got, wanted))
    errors, norms = (got - wanted).norm(dim=1), wanted.norm(dim=1)
    assert errors.norm() <= 0.03 * norms.norm() and errors.max() <= 0.1 * norms.max()


def assert_all_near(got, wanted):
    for pair in zip(got, wanted, strict=True):
        assert_near(*pair)


def step(fn, *args):
    """The result and the gradients, as copies."""
    result = fn(*args)
    gradients = torch.autograd.grad(result, [each for each in args if each.requires_grad], torch.ones_like(result))
    return [each.detach().clone() for each in (result, *gradients)]


@gpu_only
@pytest.mark.parametrize("fn", [dense, causal])
def test_a_first_call_needs_little_more_memory_than_eager(device, field, fn, monkeypatch, tmp_path):
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})
    data = Inputs(device)
    args = data.matmul(32768, 3072, 768, grad=True) if fn is dense else data.attention(8, 16, 2048, 64, grad=True)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting = torch.cuda.memory_reserved()
    wanted = [each.cpu() for each in step(fn, *args)]
    budget = resting + 1.25 * (torch.cuda.max_memory_reserved() - resting) + 2**26
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(budget / torch.cuda.mem_get_info()[1])
    try:
        with field.running("gelu" if fn is dense else ATTENTION_BACKWARD):
            got = [each.cpu() for each in step(judge.compile_fresh(fn, "bufops"), *args)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_all_near(got, wanted)
    assert torch.rand(8, device=device).isfinite().all()


@gpu_only
def test_cuda_graphs_replay_training_on_new_data_and_weights(device, field):
    def model(x, labels, packed, head):
        mixed = causal(*F.linear(x, packed).unflatten(-1, (3, 8, 64)).permute(2, 0, 3, 1, 4))
        hidden = x + F.gelu(mixed.transpose(1, 2).flatten(2))
        return F.cross_entropy(widen(F.linear(hidden, head)).flatten(0, 1), labels.flatten())

    data = Inputs(device)
    weights = [data.normal(rows, 512, scale=512**-0.5, grad=True) for rows in (3 * 512, 32003)]
    torch.compiler.reset()
    compiled = torch.compile(model, backend="bufops", mode="reduce-overhead", fullgraph=True)
    with field.running(LOSS, ATTENTION_BACKWARD):
        for number in range(5):
            x, labels = data.normal(8, 640, 512), data.integers(0, 32003, 8, 640)
            labels[:, : 128 * number] = -100
            torch.compiler.cudagraph_mark_step_begin()
            assert_all_near(step(compiled, x, labels, *weights), step(model, x, labels, *weights))
            for weight in weights:
                weight.detach().copy_(weight.detach().flip(0))


@slow
@gpu_only
def test_a_captured_launch_outlives_more_shapes_than_the_launcher_keeps(device, field):
    data = Inputs(device)
    x, w, bias = data.matmul(9300, 3072, 768)
    compiled, slot = judge.compile_fresh(dense, "bufops", dynamic=True), data.normal(5000, 768)
    with field.running("gelu"):
        compiled(x[:200], w, bias)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # in a bucket that has not been tuned
        replayed = compiled(slot, w, bias)
    held = torch.cuda.memory_allocated()
    for rows in range(300, len(x)):
        if rows % 500:
            compiled(x[:rows], w, bias)
        else:
            assert_near(compiled(x[:rows], w, bias), dense(x[:rows], w, bias))
    gc.collect()
    assert torch.cuda.memory_allocated() - held < 2**26
    slot.normal_()
    graph.replay()
    assert_near(replayed, dense(slot, w, bias))


@slow
def test_one_dynamic_graph_crosses_buckets_and_alignments(device, field):
    data = Inputs(device)
    _, w, bias = data.matmul(grad=True)

    def rows(count):
        return data.normal(count * len(w) + 1)[count % 2 :][: count * len(w)].view(count, -1).requires_grad_()

    counts = data.pick((4096, 2, 63, 65, 1024, 1025, 4097, 20011), (16, 2, 65))
    field.check("gelu", dense, *((rows(count), w, bias) for count in counts), dynamic=True)


@gpu_only
def test_models_are_served_from_threads_with_streams_of_their_own(device, field):
    def gate(x, w, bias):
        first, second = torch.chunk(x @ w + bias, 2, -1)
        return F.silu(first) * second

    def serve(fn, compiled, args):
        with torch.cuda.stream(torch.cuda.Stream()):
            samples = []
            for _ in range(10):
                torch.cuda._sleep(2_000_000)  # clock cycles: the input arrives late
                args[0].normal_()
                samples.append((args[0].clone(), compiled(*args)))
                args[0].fill_(torch.nan)  # and goes early
            for given, got in samples:
                assert_near(got, fn(given, *args[1:]))

    data = Inputs(device)
    torch.compiler.reset()
    cases = (dense, data.matmul()), (gate, data.matmul()), (causal, data.attention())
    jobs = [(fn, torch.compile(fn, backend="bufops", fullgraph=True), args) for fn, args in cases]
    with field.running("gelu", "silu", ATTENTION):
        for _, compiled, args in jobs:
            compiled(*args)
    with ThreadPoolExecutor(len(jobs)) as pool:
        for served in [pool.submit(serve, *job) for job in jobs]:
            served.result()


@slow
@gpu_only
def test_returned_logits_beyond_int32(device, field):
    """An odd vocabulary, in about 25 GB."""

    def model(hidden, weight, labels):
        logits = F.linear(hidden, weight)
        return F.cross_entropy(logits.float(), labels, reduction="sum"), logits

    hidden, weight, labels = Inputs(device).classifier(17000, 128259, 256)
    with field.running("cross_entropy_mm"):
        loss, logits = judge.compile_fresh(model, "bufops")(hidden, weight, labels)
        gradients = torch.autograd.grad(loss, (hidden, weight))
    wide, total = [each.detach().float().requires_grad_() for each in (hidden, weight)], 0
    for rows, own_labels, got in zip(wide[0].split(1000), labels.split(1000), logits.split(1000), strict=True):
        part, wanted = model(rows, wide[1], own_labels)
        assert_near(got, wanted)
        part.backward()
        total += part.detach()
    assert_all_near([loss, *gradients], [total, wide[0].grad, wide[1].grad])


@slow
@gpu_only
def test_a_mask_beyond_int32(device, field):
    """Packed documents. PyTorch's own attention has no cap, so ours runs by default too."""

    def attend(q, k, v, visible):
        return (torch.tanh(q @ k.mT / 240) * 30).masked_fill(~visible, -torch.inf).softmax(-1) @ v

    def by_document(*tensors):
        apart = (each.float().unflatten(2, (-1, 2048)) for each in tensors)
        return attend(*apart, visible[:2048, :2048]).flatten(2, 3).to(BF16)

    qkv, documents = Inputs(device).attention(1, 2, 23 * 2048, 64, grad=True), torch.arange(23 * 2048).cuda() // 2048
    visible = documents[:, None] == documents
    with field.running() as names:
        got = step(judge.compile_fresh(attend, "bufops"), *qkv, visible)
    assert ATTENTION_BACKWARD in names
    assert_all_near(got, step(by_document, *qkv))
