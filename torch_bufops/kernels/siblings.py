"""Several GEMMs in one launch. Each has a share of the grid's blocks, and those that are alike share their code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .gemm import gemm


@gluon.jit
def run_one_of(members: gl.tuple, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr) -> None:
    """Run the member whose share this block is in, if any. A member is `gemm`'s arguments, with the schedule last."""
    last_start, last_blocks = members[len(members) - 1][4].share
    if (gl.program_id(0) >= members[0][4].share[0]) & (gl.program_id(0) < last_start + last_blocks):
        own = members[0]
        for index in gl.static_range(1, len(members)):
            if gl.program_id(0) >= members[index][4].share[0]:
                own = members[index]
        gemm(own[0], own[1], own[2], own[3], own[4], CONFIG, EPILOGUE)
