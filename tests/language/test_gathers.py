import re

import pytest
import torch
from snippets import compiled, kernel_of, launch, numbered, refusal

from torch_bufops.check import KernelFault

ROLES = """
@bl.jit
def fetch(ring, table, index, COMMITS: bl.constexpr):
    for step in range(5):
        rows = bl.load(index + 16 * step + bl.arange(0, 16, bl.gather_layout(bl.int16)))
        slot = ring.acquire(step)
        slot.gather(table, rows, 64, slot.buffers)
        if COMMITS:
            slot.commit()

@bl.jit
def drain(ring, out):
    for step in range(5):
        write(out + 1024 * step, ring.take(step))
"""
BODY = """
ring = bl.gather_ring(bl.alloc(bl.int16, (2, 16, 64)), True, {declared})
table = bl.Table(x, 40, 104, 128)
bl.specialize((bl.role(drain, (ring, out), 4, 64), bl.role(fetch, (ring, table, n, {commits}), 2, 64)))
"""


def gather(device, commits=True):
    x, index = numbered(40, 128, device=device), torch.randint(-3, 43, (80,), dtype=torch.int32).to(device)
    out = torch.full((80, 64), -7, dtype=torch.int16, device=device)
    launch(kernel_of(BODY.format(declared=2, commits=commits), ROLES), device, x, out, index)
    return x, index, out


def test_rows_and_columns_outside_the_table_are_zeros(device):
    x, index, out = gather(device)
    inside = (index >= 0) & (index < 40)
    assert 0 < inside.sum() < 80
    assert torch.equal(out, torch.nn.functional.pad(x[index.clamp(0, 39), 64:104], (0, 24)) * inside[:, None])


def test_a_slot_that_is_never_committed_is_never_full():
    with pytest.raises(KernelFault, match="0 of 64 arrivals"):
        gather("cpu", commits=False)


def test_every_thread_copies_16_bytes_and_arrives():
    ptx = compiled(BODY.format(declared=2, commits=True).replace(", n,", ", x,"), ROLES).text("ptx")
    assert set(re.findall(r"cp\.async\.(c.)\.shared\.global[^;]*\], (\w+)", ptx)) == {("cg", "0x10")}
    assert re.search(r"^\s*cp\.async\.mbarrier\.arrive\.noinc", ptx, re.MULTILINE), "the arrival has a predicate"


def test_the_producer_has_the_warps_that_the_barrier_counts():
    body = BODY.format(declared=4, commits=True).replace(", n,", ", x,")
    assert "a role of 4 warps, and this one has 2" in refusal(body, ROLES)
