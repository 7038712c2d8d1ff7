"""What one block may use, on Hopper and on sm_100."""

from collections.abc import Iterable

SHARED_BYTES = 227 * 1024
REGISTERS = 65536
WARPS = 32


def too_much_shared_memory(who: str, needed: int, buffers: Iterable[tuple[str, int]]) -> ValueError:
    """The error to raise. `buffers` holds a description and a size for each."""
    lines = [f"\n  {size:>7}  {text}" for text, size in sorted(buffers, key=lambda each: -each[1])]
    return ValueError(f"{who} needs {needed} bytes of shared memory, and a block has {SHARED_BYTES}:{''.join(lines)}")
