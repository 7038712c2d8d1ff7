"""Find the last of several blocks to finish, so that it can add up their partial results in the same launch.

No block waits for another. The counter is a 64-bit word of workspace that nobody has cleared, since clearing it would
take a launch, and a counter that outlived the call would be shared between streams. Its high bits hold a tag while it
counts, and the first block to find no tag starts it at zero. The last block wipes the tag, so memory holds one only
during a launch. Read as 16, 32 or 64-bit floats, the tag is NaNs that no instruction produces.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl

MAX_ARRIVALS = 1023

_COUNT = gl.constexpr(MAX_ARRIVALS)
_TAG = gl.constexpr(0x7FFB_FFA5_7FC9_FC00)


@gluon.jit
def _as_word(counter: gl.tensor) -> gl.tensor:
    return counter.to(gl.pointer_type(gl.int64))


@gluon.jit
def peek(counter: gl.tensor) -> gl.tensor:
    return gl.load(_as_word(counter), volatile=True)


@gluon.jit
def start_counting(counter: gl.tensor, peeked: gl.tensor) -> None:
    """Each block calls this before it arrives: best while it waits for its first tiles, which hides the latency."""
    # The swap fails only if another block has started the counter since, and that block's start then serves.
    gl.atomic_cas(_as_word(counter), peeked, gl.where(peeked & ~_COUNT == _TAG, peeked, _TAG), sem="relaxed")


@gluon.jit
def arrive(counter: gl.tensor, expected: gl.tensor) -> gl.tensor:
    """Publish this role's stores, and return whether it is the last of `expected` to do so."""
    word = _as_word(counter)
    bl.thread_barrier()  # one thread releases the stores of all
    is_last = (gl.atomic_add(word, 1, sem="acq_rel") & _COUNT) == expected - 1
    gl.store(word, 0, is_last)
    return is_last


@gluon.jit
def load_published(pointers: gl.tensor, mask: gl.tensor, other: gl.constexpr) -> gl.tensor:
    """Read what other blocks stored before they arrived. L1 is not coherent, so this goes past it."""
    return gl.load(pointers, mask, other, cache_modifier=".cg")
