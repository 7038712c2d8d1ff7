"""A persistent, warp-specialized GEMM. One warp loads, and two warpgroups each multiply half of a 128x256 tile."""

import torch
from launching import DEVICE, launch

import torch_bufops.language as bl


@bl.jit
def load(operands, a, b, tiles, steps):
    for tile in range(tiles.count):
        row, column = tiles.origin(tile)
        for k in range(steps):
            slot = operands.acquire(tile * steps + k)
            slot.load(a, (row, k * 64), slot.buffers[0])
            slot.load(b, (k * 64, column), slot.buffers[1])


@bl.jit
def multiply(operands, first, steps, ROW: bl.constexpr):
    """64 rows of one tile's product, from `steps` slots of the ring."""
    total = bl.accumulator(64, 256)
    for k in range(steps):
        a, b = operands.wait(first + k)
        total = bl.mma(a.subview((ROW, 0), (64, 64)), b, total, add=k > 0)
        total = bl.mma_wait(total, pending=1)  # this step's MMA runs on; the last step's is done
        operands.release(first + k - 1, when=k > 0)
    product = bl.mma_result(total)
    operands.release(first + steps - 1)
    return product


@bl.jit
def consume(operands, queue, c, tiles, steps, ROW: bl.constexpr):
    for tile in range(tiles.count):
        row, column = tiles.origin(tile)
        parts = bl.split_columns(multiply(operands, tile * steps, steps, ROW), 64)
        for i in bl.static_range(4):
            queue.store(4 * tile + i, parts[i].to(c.dtype), c, (row + ROW, column + 64 * i))
    queue.drain()


@bl.jit
def gemm_kernel(a, b, c):
    tiles, steps = bl.tile_schedule(c.shape, (128, 256), group=8), bl.cdiv(a.shape[1], 64)
    operands = bl.ring((bl.alloc(a.dtype, (4, 128, 64)), bl.alloc(b.dtype, (4, 64, 256))), consumers=2)
    roles = ()
    for half in bl.static_range(2):
        queue = bl.store_queue(bl.alloc(c.dtype, (2, 64, 64)))
        roles += (bl.role(consume, (operands, queue, c, tiles, steps, 64 * half), warps=4, registers=232),)
    roles += (bl.role(load, (operands, a, b, tiles, steps), warps=1, registers=40),)
    bl.specialize(roles)


def gemm(a, b):
    """`a @ b` for row-major bf16 or fp16 matrices whose widths are multiples of 8."""
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"cannot multiply {list(a.shape)} by {list(b.shape)}")
    c = a.new_empty(a.shape[0], b.shape[1])
    descriptors = bl.descriptor(a, (128, 64)), bl.descriptor(b, (64, 256)), bl.descriptor(c, (64, 64))
    launch(gemm_kernel, a.device, *descriptors, maxnreg=168)
    return c


if __name__ == "__main__":
    a, b = (torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) for shape in ((300, 328), (328, 520)))
    print(f"largest error on {DEVICE}: {(gemm(a, b) - a.double() @ b.double()).abs().max():.3f}")
