"""FlexAttention on our kernels, against the same attention written out."""

from unittest import mock

import pytest
import torch
from attention_support import BACKWARD, FORWARD, INF, qkv
from support import judge
from support.graphs import outline, rewritten
from support.kernels import check_values, kernels_run, random
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

LISTS = "bufops_attention_list_blocks"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def backward_on_the_cpu():
    with mock.patch.object(flex, "_validate_device", lambda *tensors: None):
        yield


def indices(q, k):
    sizes = *q.shape[:3], k.shape[2]
    return torch.meshgrid(*(torch.arange(size, device=q.device) for size in sizes), indexing="ij")


def written_out(q, k, v, score_mod=None, mask_mod=None, scale=None, with_totals=False):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * (scale or q.shape[-1] ** -0.5)
    scores = score_mod(scores, *indices(q, k)) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*indices(q, k)), -INF) if mask_mod else scores
    empty = (scores == -INF).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    result = scores.softmax(-1).masked_fill(empty, 0).to(v.dtype) @ v
    return (result, scores.logsumexp(-1).masked_fill(empty[..., 0], -INF)) if with_totals else result


def check_flex(args, score_mod=None, mask_mod=None, blocks=None, dynamic=False, **options):
    q, k, _ = args
    if mask_mod and not blocks:
        blocks = create_block_mask(mask_mod, *q.shape[:3], k.shape[2], q.device)

    def attend(q, k, v):
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=True, **options)

    compiled = judge.compile_fresh(attend, "bufops", dynamic)
    names = check_values(compiled, lambda *each: written_out(*each, score_mod, mask_mod, **options), args)
    assert FORWARD in names and (BACKWARD in names) == q.requires_grad and (LISTS in names) == bool(blocks)
    return names


def causal(b, h, i, j):
    return j <= i


def documents(device, length):
    document = torch.bucketize(torch.arange(length, device=device), torch.tensor([3, 50, 390], device=device))
    return lambda b, h, i, j: (j <= i) & (document[i] == document[j])


def alibi(device, heads):
    slopes = torch.exp2(-torch.arange(1.0, heads + 1, device=device) * 8 / heads)
    return lambda score, b, h, i, j: score + slopes[h] * (j - i)


def test_documents_with_alibi(device):
    check_flex(qkv(device, 424, heads=2, key_heads=1, grad=True), alibi(device, 2), documents(device, 424))


@slow
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("length", [512, 427])
def test_documents(device, size, length):
    check_flex(qkv(device, length, size=size, grad=True), mask_mod=documents(device, length))


@slow
def test_masks_that_differ_by_batch_and_head(device):
    prefix, window = torch.tensor([0, 140], device=device), torch.tensor([20, 300, 130, 60], device=device)

    def mask(b, h, i, j):
        return (j < prefix[b]) | ((j <= i) & (i - j < window[h]))

    check_flex(qkv(device, 400, batch=2, heads=4, key_heads=2, grad=True, dtype=torch.float16), mask_mod=mask)


@slow
@pytest.mark.parametrize("size", [64, 128])
def test_comparisons_of_positions(device, size):
    """The kernels make them for a whole row of a block at once."""
    reach = torch.tensor([2**40, 37], device=device)
    document = (torch.arange(300, device=device) // 170) << 32  # they differ only in their upper halves

    def mask(b, h, i, j):
        near = ((j - i).abs() < 250) | (j == 3)
        return (((i - j <= reach[h]) & (j != i + 2)) | (j < 3)) & (document[i] == document[j]) & (j - 131 <= i) | ~near

    def within_documents(b, h, i, j):
        return (j <= i) & (document[i] == document[j]) & (i - j < reach[h])

    def score_mod(score, b, h, i, j):
        return torch.where(j >= i - 5, score, score - (i - j).abs() / 64)

    check_flex(qkv(device, 300, size=size, grad=True), score_mod, within_documents if size == 128 else mask)


@slow
def test_hidden_blocks_in_the_middle_are_not_read(device):
    def mask(b, h, i, j):
        return ((j < 4) | (j >= 390)) & (i >= 130)

    q, k, v = qkv(device, 300, 500, grad=True)
    check_flex((q, k, v), mask_mod=mask)
    v.detach()[:, :, 128:384] = torch.nan
    compiled = judge.compile_fresh(flex_attention, "bufops")
    assert compiled(q, k, v, None, create_block_mask(mask, None, None, 300, 500, device)).isfinite().all()


@slow
@pytest.mark.parametrize("kind", ["capped", "relative", "dense", "nested", "by head", "huge", "detached"])
def test_score_mods(device, kind):
    table, bias = random(2, 599, device=device), random(300, 2, 320, device=device)
    order, gain = torch.randperm(300, device=device), torch.tensor(1.5, device=device)
    mods = {
        "capped": lambda score, b, h, i, j: torch.tanh(score / 3) * 3,
        "relative": lambda score, b, h, i, j: score + table[h, i - j],
        "dense": lambda score, b, h, i, j: score * gain + bias[i, h, j] + bias[j, 1, 7],
        "nested": lambda score, b, h, i, j: torch.where(order[order[i]] // 7 > order[j] % 50, score, score.relu()),
        "by head": lambda score, b, h, i, j: score - torch.exp2(-(h + 1.0)) * (i - j).abs(),
        "huge": lambda score, b, h, i, j: torch.where(j <= i, score, -1e30),
        "detached": lambda score, b, h, i, j: score + score.detach().sin(),
    }
    check_flex(qkv(device, 300, grad=True), mods[kind], scale=0.1)


@slow
@pytest.mark.parametrize("block_size", [256, (128, 256)])
def test_larger_blocks(device, block_size):
    blocks = create_block_mask(causal, None, None, 600, 600, device, BLOCK_SIZE=block_size)
    check_flex(qkv(device, 600, heads=1, grad=True), mask_mod=causal, blocks=blocks)


@slow
@pytest.mark.parametrize("as_full", [False, True])
def test_lists_made_by_hand(device, as_full):
    """They have no mask_mod, are unsorted, and name the last block, which is ragged."""
    counts, order = (torch.tensor([[each]], dtype=torch.int32, device=device) for each in ([2, 0, 1], [[2, 0, 1]] * 3))
    lists = (counts * 0, order, counts, order) if as_full else (counts, order)
    blocks = BlockMask.from_kv_blocks(*lists, seq_lengths=(300, 300))

    def visible(b, h, i, j):
        return ((i < 128) & (j < 128)) | ((i // 128 != 1) & (j >= 256))

    check_flex(qkv(device, 300, grad=True), mask_mod=visible, blocks=blocks)


@slow
@pytest.mark.parametrize("uses_result", [True, False])
def test_log_sum_exp_and_its_gradient(device, uses_result):
    def mask(b, h, i, j):
        return j < i - 2

    blocks = create_block_mask(mask, None, None, 300, 300, device)

    def attend(q, k, v):
        result, extras = flex_attention(q, k, v, None, blocks, return_aux=AuxRequest(lse=True))
        return (result if uses_result else v), extras.lse.bfloat16()

    def expected(q, k, v):
        result, totals = written_out(q, k, v, None, mask, with_totals=True)
        return (result if uses_result else v), totals.to(q.dtype)

    assert BACKWARD in check_values(judge.compile_fresh(attend, "bufops"), expected, qkv(device, 300, grad=True))


@pytest.mark.gpu
def test_beside_inductors_backward():
    """The slopes need a gradient, so only forward is ours. PyTorch gives the largest scores on a GPU alone."""
    blocks = create_block_mask(causal, None, None, 300, 300)

    def attend(q, k, v, slopes):
        request = AuxRequest(lse=True, max_scores=True)
        result, extras = flex_attention(
            q, k, v, lambda score, b, h, i, j: score + slopes[h] * (j - i), blocks, return_aux=request
        )
        return result, *extras

    args = (*qkv("cuda", 300, grad=True), torch.tensor([0.1, 0.02], device="cuda", requires_grad=True))
    with kernels_run("cuda") as names:
        ours = judge.execute(judge.compile_fresh(attend, "bufops"), args).results
    assert FORWARD in names and BACKWARD not in names
    for name, theirs in judge.execute(judge.compile_fresh(attend, "inductor"), args).results.items():
        assert torch.dist(ours[name].float(), theirs.float()) <= 0.02 * theirs.float().norm(), name


@slow
def test_lengths_and_numbers_that_change(device):
    def attend(q, k, v, blocks, table, window):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + table[i - j] * (i - j < window + 1), blocks)

    compiled = judge.compile_fresh(attend, "bufops", dynamic=True)
    for length in (400, 424):
        mask, table = documents(device, length), random(length + 9, device=device)
        blocks = create_block_mask(mask, None, None, length, length, device)

        def ours(*each):
            return compiled(*each, blocks, table, length // 4)  # noqa: B023

        def expected(*each):
            return written_out(*each, lambda s, b, h, i, j: s + table[i - j] * (i - j <= length // 4), mask)  # noqa: B023

        assert BACKWARD in check_values(ours, expected, qkv(device, length, grad=True))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"block_mask": create_block_mask(causal, None, None, 200, 200, "cpu", BLOCK_SIZE=64)}, "no multiple of 128"),
        ({"score_mod": lambda score, *_: torch.lgamma(score)}, "`lgamma` is not an elementwise"),
        ({"kernel_options": {"BACKEND": "TRITON"}}, "kernel_options names"),
    ],
)
def test_what_is_declined_says_why(options, reason):
    report, (graph,) = rewritten(lambda q, k, v: flex_attention(q, k, v, **options), *qkv("cpu", 200))
    assert "_sparse_attention" not in outline(graph) and all(reason in site.reason for site in report.sites)
    assert len(report.sites) == 2
