"""`softmax(a @ b)` in one kernel. Two warpgroups take turns: one multiplies while the other normalizes its rows."""

import torch
from gemm import load, multiply
from launching import DEVICE, launch

import torch_bufops.language as bl


@bl.jit
def softmax(scores, width):
    """Columns from `width` on lie outside the matrix, where TMA supplied zeros."""
    columns = bl.arange(0, 256, bl.SliceLayout(0, scores.type.layout))
    scores = bl.where(columns[None, :] < width, scores, float("-inf"))
    weights = bl.exp(scores - bl.max(scores, 1)[:, None])
    return weights * (1 / bl.sum(weights, 1))[:, None]


@bl.jit
def consume(operands, turns, queue, out, tiles, steps, WHO: bl.constexpr):
    for tile in range(WHO, tiles.count, 2):
        turns.wait(tile)
        scores = multiply(operands, tile * steps, steps, 0)
        turns.allow(tile + 1)
        queue.store(tile, softmax(scores, out.shape[1]).to(out.dtype), out, tiles.origin(tile))
    queue.drain()


@bl.jit
def gemm_softmax_kernel(a, b, out):
    tiles, steps = bl.tile_schedule(out.shape, (64, 256)), bl.cdiv(a.shape[1], 64)
    operands = bl.ring((bl.alloc(a.dtype, (4, 64, 64)), bl.alloc(b.dtype, (4, 64, 256))))
    turns = bl.turns(2)
    roles = ()
    for who in bl.static_range(2):
        queue = bl.store_queue(bl.alloc(out.dtype, (1, 64, 256)))
        roles += (bl.role(consume, (operands, turns, queue, out, tiles, steps, who), warps=4, registers=232),)
    roles += (bl.role(load, (operands, a, b, tiles, steps), warps=1, registers=40),)
    bl.specialize(roles)


def gemm_softmax(a, b):
    """Takes what `gemm` takes. A row must fit in one tile, so `b` has at most 256 columns."""
    if a.shape[1] != b.shape[0] or b.shape[1] > 256:
        raise ValueError(f"needs [M, K] and [K, N] with N up to 256, not {list(a.shape)} and {list(b.shape)}")
    out = a.new_empty(a.shape[0], b.shape[1])
    descriptors = bl.descriptor(a, (64, 64)), bl.descriptor(b, (64, 256)), bl.descriptor(out, (64, 256))
    launch(gemm_softmax_kernel, a.device, *descriptors, maxnreg=168)
    return out


if __name__ == "__main__":
    a, b = (torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) for shape in ((500, 200), (200, 136)))
    print(f"largest error on {DEVICE}: {(gemm_softmax(a, b) - (a.double() @ b.double()).softmax(1)).abs().max():.4f}")
