"""Our attention kernels against cuDNN, and capped attention in plain PyTorch against FlexAttention."""

from functools import partial

import pytest
import torch
from compiling import compiled, ours, random, with_backward
from support import judge
from support.kernels import kernels_run
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from torch_bufops.ops.attention import standard_recipe
from torch_bufops.ops.attention_fused import fused_attention, fused_attention_backward

aten, attention = torch.ops.aten, torch.ops.bufops.attention
sdpa = torch.nn.functional.scaled_dot_product_attention
SHAPES = {128: (2, 16, 4096, 128), 64: (4, 32, 2048, 64)}
CAP = 50.0


def cudnn(*args, **options):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa(*args, **options)


def judged(*args, **options):
    """The operator's call, once it has met the numerics rule with our kernels in the profile."""
    call = partial(attention, **options)
    judge.verdict("attention", judge.execute(call, args), partial(sdpa, **options), args)
    with kernels_run("cuda") as names:
        call(*args)
    assert names, "no kernel of ours ran"
    return partial(call, *args)


@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
@pytest.mark.parametrize(("size", "target"), [(128, 1.05), (64, 1.0)], ids=["128", "64"])
def test_attention_forward(contest, size, target, is_causal):
    args = [random(*SHAPES[size]) for _ in range(3)]
    contest(judged(*args, is_causal=is_causal), {"cudnn": partial(cudnn, *args, is_causal=is_causal)}, target)


def test_attention_forward_short(contest):
    args = [random(32, 12, 512, 64) for _ in range(3)]
    contest(judged(*args), {"cudnn": partial(cudnn, *args)}, 1.0)


def test_attention_forward_padded(contest):
    """Causal, with lengths from half to full. Our time includes the summary; cuDNN's mask is converted ahead."""
    args = [random(4, 2048, 32, 64).transpose(1, 2) for _ in range(3)]
    position = torch.arange(2048, device="cuda")
    mask = (position <= position[:, None]) & (position < torch.linspace(1024, 2048, 4).cuda().view(4, 1, 1, 1))
    bias = torch.where(mask, 0, -torch.inf).bfloat16()
    contest(judged(*args, mask), {"cudnn": partial(cudnn, *args, bias)}, 1.0)


@pytest.mark.parametrize("is_causal", [False, True], ids=["plain", "causal"])
@pytest.mark.parametrize("size", SHAPES)
def test_attention_backward(contest, size, is_causal):
    leaves = [random(*SHAPES[size], grad=True) for _ in range(3)]
    judged(*leaves, is_causal=is_causal)
    args, gradient = [each.detach() for each in leaves], random(*SHAPES[size])
    _, recipe = standard_recipe(torch.bfloat16, size**-0.5, None, (None, 0 if is_causal else None), None)
    options = (None, None, None, None, [], recipe, False)
    backward = partial(fused_attention_backward, gradient, *args, *fused_attention(*args, *options), *options)
    result, totals, *lengths, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        *args, None, True, 0, is_causal
    )
    saved = (result, totals, seed, offset, None, *lengths, 0, is_causal)
    peer = partial(aten._scaled_dot_product_cudnn_attention_backward, gradient, *args, *saved)
    contest(backward, {"cudnn": peer}, 0.9)


def softcap_attention(q, k, v):
    scores = torch.tanh(q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5 / CAP) * CAP
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(("training", "target"), [(False, 2.0), (True, 1.3)], ids=["forward", "training"])
def test_softcap_attention(contest, training, target):
    args = [random(*SHAPES[128], grad=training) for _ in range(3)]
    blocks = create_block_mask(lambda batch, head, query, key: key <= query, None, None, 4096, 4096)

    def flex(q, k, v):
        return flex_attention(q, k, v, lambda score, *position: torch.tanh(score / CAP) * CAP, blocks)

    calls = [ours(softcap_attention, *args), compiled(flex, *args)]
    mine, theirs = map(with_backward, calls) if training else calls
    contest(mine, {"flex": theirs}, target)
