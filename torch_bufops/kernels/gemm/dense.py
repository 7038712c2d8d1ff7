"""The dense GEMM, alone or as one of several in a launch."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ..fp8.mainloop import BlockScales
from ..fp8.scaling import scaled_mainloop
from .loader import KSegment, tma_loader
from .pipeline import run_pipeline
from .scheduler import Schedule, tile_scheduler
from .store import Routes, epilogue_store


class Arguments(NamedTuple):
    k_segments: tuple[KSegment, ...]
    inputs: Routes
    outputs: Routes
    partials: Any  # the workspace for split-K
    schedule: Schedule
    block_scales: tuple[BlockScales, ...] = ()  # of `a`, then of each N segment
    line_scales: tuple[Any, ...] = ()  # of each N segment


@gluon.jit
def dense_gemm(
    arguments: Arguments, side_inputs: bl.TilePrefetcher, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    loader = tma_loader(arguments.k_segments, side_inputs, CONFIG)
    mainloop = scaled_mainloop(loader.ring, arguments.block_scales, arguments.line_scales, arguments.schedule, CONFIG)
    stores = ()
    for _ in gl.static_range(len(CONFIG.by_consumer)):
        stores += (epilogue_store(arguments.inputs, arguments.outputs, arguments.partials, CONFIG, EPILOGUE),)
    run_pipeline(tile_scheduler(arguments.schedule), loader, mainloop, stores, CONFIG)


@gluon.jit
def run_one_of(members: gl.tuple, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr) -> None:
    """Of GEMMs that share their code and have neighbouring shares of the grid, run this block's, if it has one."""
    last_start, last_blocks = members[len(members) - 1].schedule.share
    if (gl.program_id(0) >= members[0].schedule.share[0]) & (gl.program_id(0) < last_start + last_blocks):
        own = members[0]
        for index in gl.static_range(1, len(members)):
            if gl.program_id(0) >= members[index].schedule.share[0]:
                own = members[index]
        dense_gemm(own, bl.tile_prefetcher(()), CONFIG, EPILOGUE)
