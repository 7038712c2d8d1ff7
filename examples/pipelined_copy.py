"""Copy a matrix: one warp loads tiles into a ring, and four pass them on through their registers."""

import torch
from launching import DEVICE, launch

import torch_bufops.language as bl

TILE = bl.constexpr((64, 64))


@bl.jit
def load(ring, source, tiles):
    for tile in range(tiles.count):
        slot = ring.acquire(tile)
        slot.load(source, tiles.origin(tile), slot.buffers)


@bl.jit
def store(ring, queue, target, tiles):
    for tile in range(tiles.count):
        queue.store(tile, ring.take(tile), target, tiles.origin(tile))
    queue.drain()


@bl.jit
def copy_kernel(source, target):
    tiles = bl.tile_schedule(source.shape, TILE)
    ring = bl.ring(bl.alloc(source.dtype, (4, TILE[0], TILE[1])))
    queue = bl.store_queue(bl.alloc(target.dtype, (2, TILE[0], TILE[1])))
    storer = bl.role(store, (ring, queue, target, tiles), warps=4, registers=128)
    loader = bl.role(load, (ring, source, tiles), warps=1, registers=40)
    bl.specialize((storer, loader))


def copy(x):
    out = x.new_empty(x.shape)
    launch(copy_kernel, x.device, bl.descriptor(x, TILE.value), bl.descriptor(out, TILE.value))
    return out


if __name__ == "__main__":
    x = torch.randn(500, 200, device=DEVICE)
    assert torch.equal(copy(x), x)
    print(f"copied on {DEVICE}")
