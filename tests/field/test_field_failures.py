"""Triggers of faults that were reported against fusing compilers and kernels, each restated in plain PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from field_support import ATTENTION, ATTENTION_BACKWARD, BF16, FP16, FP32, LOSS, MATMUL, Inputs, dense, gpu_only, widen
from support.judge import check, compare, compile_fresh, verdict

from torch_bufops.kernels.hopper import processors

INF, NAN = float("inf"), float("nan")


def attend(q, k, v):
    return (q @ k.transpose(-2, -1) * 0.125).softmax(-1) @ v


def linear_loss(h, w, labels):
    return F.cross_entropy(widen(F.linear(h, w)), labels)


# A rewrite that changes the meaning of the program


# https://github.com/pytorch/pytorch/issues/167313
def test_addmm_alpha_beta(device, field):
    """The coefficients count; beta=0 discards a NaN addend; a NaN operand survives the activation."""
    data = Inputs(device)
    x, w, _ = data.matmul()
    addend = data.normal(len(x), w.shape[1])
    x[3, 5] = NAN
    for alpha, beta, c in ((0.25, -1.5, addend), (3.0, 0.0, torch.full_like(addend, NAN))):

        def fn(c, x, w):
            return torch.addmm(c, x, w, alpha=alpha, beta=beta).relu()

        field.check("addmm_relu", fn, (c, x, w), label=f"alpha={alpha} beta={beta}")


# https://github.com/pytorch/pytorch/issues/196468
def test_attention_softmax_axis(device, field):
    """Graphs that only look like attention, with equal sizes so that no shape check can object."""
    data = Inputs(device)
    for axis in (-2, 1):

        def fn(q, k, v):
            return (q @ k.transpose(-2, -1) / 4).softmax(axis) @ v

        field.check("bmm", fn, data.attention(), label=f"softmax over axis {axis}")

    def key_permuted(q, k, v):
        return (q @ k.permute(0, 2, 3, 1) * 0.125).softmax(-1) @ v

    field.check(ATTENTION, key_permuted, data.attention(*data.pick((1, 128, 128, 64), (2, 8, 8, 16))))


# Layout and alignment


# https://github.com/triton-lang/triton/issues/10927
@pytest.mark.slow
@torch._inductor.config.patch(shape_padding=False)  # or the kernel may never see such rows
def test_odd_row_pitch(device, field):
    """Rows that are not a multiple of 16 bytes long: first packed, then padded with NaN."""
    data = Inputs(device, FP16)
    sizes = data.pick((777, 1003, 1001), (19, 35, 37))
    field.check("gelu", dense, data.matmul(*sizes, grad=True), label="packed")

    def padded(t):
        return F.pad(t, (0, 8 - t.shape[1] % 8), value=NAN)[:, : t.shape[1]]

    x, w, bias = data.matmul(*sizes)
    field.check("gelu", dense, (padded(x), padded(w), bias), label="padded rows")
    field.check("gelu", dense, (padded(x.T.contiguous()).T, padded(w.T.contiguous()).T, bias), label="padded columns")


# https://github.com/triton-lang/triton/issues/11583
def test_store_into_column_slice(device, field):
    """The result ends in the middle of a 16-byte unit whose remainder holds live data."""
    data = Inputs(device)
    x, w, bias = data.matmul()
    n = w.shape[1] - 5
    buffer = data.normal(len(x) + 1, w.shape[1])

    def sliced_inside(buffer, x, w, bias):
        buffer[:-1, :n] = dense(x, w, bias)
        return buffer

    def sliced_outside(view, x, w, bias):
        return view.copy_(dense(x, w, bias))

    field.check("gelu", sliced_inside, (buffer, x, w[:, :n], bias[:n]))
    field.check("gelu", sliced_outside, (buffer[:-1, :n], x, w[:, :n], bias[:n]))


# https://github.com/Dao-AILab/flash-attention/issues/355
@pytest.mark.slow
def test_strided_upstream_gradient(device, field):
    """Backward receives a gradient that is transposed, broadcast, or a slice of a wider one."""
    data = Inputs(device, FP16)
    consumers = {
        "transposed": lambda y: y.transpose(-2, -1).contiguous(),
        "broadcast": lambda y: y.sum(-1),
        "sliced": lambda y: torch.cat([torch.ones_like(y[..., :3]), y], -1),
    }
    for name, consume in consumers.items():

        def fn(q, k, v, x, w):
            return consume(F.scaled_dot_product_attention(q, k, v, is_causal=True)), consume(x @ w)

        field.check(ATTENTION_BACKWARD, fn, data.attention(grad=True) + data.matmul(grad=True)[:2], label=name)


# Masks and extreme values


# https://github.com/pytorch/pytorch/issues/110213
def test_fully_masked_rows(device, field):
    """Left padding. Eager gives a uniform average, NaN or zeros, depending on how the mask is written."""
    data = Inputs(device)
    q, k, v = data.attention(grad=True)
    length = q.shape[2]
    visible = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    visible[:, : length // 3] = False

    def additive(q, k, v, mask):
        return (q @ k.transpose(-2, -1) * 0.125 + mask).softmax(-1) @ v

    def boolean(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    def mask_of(value):
        return torch.zeros_like(visible, dtype=BF16).masked_fill(~visible, value)

    field.check(ATTENTION, additive, (q, k, v, mask_of(torch.finfo(BF16).min)), label="lowest finite value")
    field.check(ATTENTION, additive, (q.detach(), k.detach(), v.detach(), mask_of(-INF)), label="-inf")
    field.check(ATTENTION, boolean, (q.detach(), k.detach(), v.detach(), visible))


# https://github.com/pytorch/pytorch/issues/105190
def test_extreme_softmax_scale(device, field):
    """Negative, zero and huge scales. Small integer q and k keep the scores exact in bfloat16."""
    data = Inputs(device)
    _, _, v = data.attention()
    q, k = (data.integers(-1, 2, *v.shape).to(BF16) for _ in range(2))
    for scale in (-5e3, 0.0, 3e12):

        def fn(q, k, v):
            return (q @ k.transpose(-2, -1) * scale).softmax(-1) @ v

        field.check(ATTENTION, fn, (q, k, v), label=f"scale={scale:g}")


# Linear + cross-entropy training


# https://github.com/linkedin/Liger-Kernel/issues/177
@pytest.mark.slow
def test_loss_all_labels_ignored(device, field):
    """One label counts, then none. With none, the mean is NaN but the gradients are zero."""
    h, w, labels = Inputs(device).classifier()
    for reduction, ignored in (("mean", -100), ("sum", 0)):

        def fn(h, w, labels):
            return F.cross_entropy(widen(F.linear(h, w)), labels, ignore_index=ignored, reduction=reduction)

        none = torch.full_like(labels, ignored)
        one = none.clone()
        one[-1] = 7
        field.check(LOSS, fn, (h, w, one), (h, w, none), label=reduction)


# https://github.com/Dao-AILab/quack/pull/209
def test_loss_backward_twice(device, field):
    """Backward must not consume what forward saved, the returned logits, or an earlier gradient."""

    def loss_and_logits(h, w, labels):
        logits = F.linear(h, w)
        return F.cross_entropy(widen(logits), labels, reduction="sum"), logits

    def single_use(h, w, labels):
        return F.cross_entropy(widen(F.linear(h, w)), labels, reduction="mean")

    # Leaves in the compile caches an equal backward graph that was free to overwrite its saved tensors.
    field.check("cross_entropy_mm", single_use, Inputs(device).classifier())
    for fn in (linear_loss, loss_and_logits):
        field.check("cross_entropy_mm", fn, Inputs(device).classifier(), backward_passes=2)


# https://github.com/linkedin/Liger-Kernel/issues/501
@pytest.mark.slow
def test_loss_under_autocast(device, field):
    """float32 parameters, a scaled loss, and a float32 bias that promotes the product again."""
    data = Inputs(device, FP32)

    def scaled_loss(h, w, labels):
        return F.cross_entropy(F.linear(h, w), labels) * 4096

    for dtype in (BF16, FP16):
        field.check(LOSS, scaled_loss, data.classifier(), autocast=dtype, label=f"loss in {dtype}")
    field.check("gelu", dense, data.matmul(grad=True), autocast=BF16, label="promoting bias")


# State carried from one call to the next


# https://github.com/triton-lang/triton/issues/4544
def test_in_place_first_call(device, field):
    """Tuning must not apply an update twice, and a tile must not overwrite an operand still in use."""
    data = Inputs(device)
    n = data.pick(2048, 32)
    x, w, bias = data.matmul(n, n, n)

    def accumulate(total, x, w):
        return total.addmm_(x, w)

    def residual(x, w, bias):
        return x.add_(dense(x, w, bias))

    total = data.normal(n, n)
    field.check(MATMUL, accumulate, (total, x, w), (total, x, w))
    field.check(MATMUL, residual, (x, w, bias), (x, w, bias))


# Sizes at the limits


# https://github.com/Dao-AILab/flash-attention/issues/1254
@pytest.mark.slow
def test_empty_dimensions(device, field):
    """With no work to do, a producer or a consumer may wait for ever on the other."""
    data = Inputs(device)
    q, k, v = data.attention()
    for label, qkv in (("no keys", (q, k[:, :, :0], v[:, :, :0])), ("no queries", (q[:, :, :0], k, v))):
        check("bufops", attend, tuple(t.contiguous().detach().requires_grad_() for t in qkv), label=label)
    n = data.pick(1024, 32)
    for mnk in ((0, n, n), (n, 0, n), (n, n, 0)):
        check("bufops", dense, data.matmul(*mnk, grad=True), label=f"M, N, K = {mnk}")
        # The backend leaves an empty matmul to Inductor. The operator cannot, and with K = 0 has a bias to store.
        args = data.matmul(*mnk)
        with field.running(*["bufops_gemm_bias"] * (mnk[2] == 0)):
            got = torch.ops.bufops.gemm(*args)
        verdict(f"gemm at {mnk}", got, lambda x, w, bias: x @ w + bias, args)


# https://github.com/triton-lang/triton/issues/10106
def test_pipeline_wraparound(device, field):
    """Fewer, as many and more K steps than pipeline stages, over several waves of tiles, repeatedly."""
    data = Inputs(device)
    m, n = data.pick((2176, 2048), (520, 264))
    assert -(-m // 256) * -(-n // 128) > processors(data.device), "some block must take a second tile"
    for k in data.pick((64, 192, 256, 320, 584, 2048), (64, 320, 584)):  # a ring has up to 8 stages of 64
        field.check("gelu", dense, *[data.matmul(m, n, k)] * data.pick(8, 1), label=f"K={k}")


# https://github.com/pytorch/pytorch/issues/189054
@gpu_only
def test_offsets_beyond_int32(device, field):
    """Over 2**31 input and 2**32 output elements, in 36 GiB. Bands of rows around each boundary are judged."""
    data = Inputs(device)
    torch.cuda.empty_cache()
    unit, n, k = data.pick((2**19, 2048, 1024), (256, 40, 32))
    _, w, bias = data.matmul(1, n, k)
    generator = torch.Generator(device).manual_seed(2024)
    x = torch.randn(4 * unit + 384, k, generator=generator, device=device, dtype=BF16)
    with field.running("gelu"):
        got = compile_fresh(dense, "bufops")(x, w, bias)
    assert got.shape == (len(x), n), f"shape {tuple(got.shape)}"
    for start in (0, unit - 128, 2 * unit - 128, 4 * unit - 128, len(x) - 256):
        rows = slice(start, start + 256)
        exact = dense(x[rows].double(), w.double(), bias.double())
        compare(f"rows from {start}", got[rows], dense(x[rows], w, bias), exact)


# Threads and streams


# https://github.com/pytorch/pytorch/issues/124565
@gpu_only
def test_backward_thread_without_context(device, field):
    """A cached kernel is the first GPU work of its thread. Strongest in a process of its own."""
    data = Inputs(device)

    def product(x, w):
        return x @ w

    args = data.matmul(grad=True)[:2]
    field.check(MATMUL, product, args, label="autograd thread")
    steps = []

    def on_new_thread(step):
        steps.append(step)
        if len(steps) <= 2:  # compile forward and backward on this thread first
            return step()

        def run():
            with torch.autograd.set_multithreading_enabled(False):
                return step()

        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    field.check(MATMUL, product, args, args, label="new thread", launch=on_new_thread)


# https://github.com/Dao-AILab/flash-attention/pull/2505
@gpu_only
def test_side_stream_and_graph(device, field):
    """A kernel launched on the wrong stream reads its input too early and escapes graph capture."""
    data = Inputs(device)
    x, w, bias = data.matmul()
    slot = torch.zeros_like(x)
    compiled = compile_fresh(dense, "bufops")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with field.running("gelu"), torch.cuda.stream(side):
        for _ in range(3):
            compiled(slot, w, bias)
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)  # clock cycles: the real input arrives late
        slot.copy_(x)
        got = compiled(slot, w, bias)
    torch.cuda.synchronize()
    verdict("side stream", got, dense, (x, w, bias))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        got = compiled(slot, w, bias)
    for number in (1, 2):
        compiled(*data.matmul())  # other addresses in between must not leak into the captured launch
        slot.copy_(data.normal(*x.shape))
        graph.replay()
        verdict(f"replay {number}", got, dense, (slot, w, bias))
