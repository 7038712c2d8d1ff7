"""The grouped GEMM."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ..fp8.scaling import scaled_mainloop
from ..gemm.loader import KSegment
from ..gemm.pipeline import run_pipeline
from ..gemm.scheduler import Schedule
from ..gemm.store import Routes, epilogue_store
from .loader import group_loader
from .scheduler import Groups, group_scheduler
from .store import Matrix, ragged_rows_store


class Arguments(NamedTuple):
    k_segments: tuple[KSegment, ...]  # with a Gathered in place of the descriptor of a gathered operand
    inputs: Routes
    outputs: Routes
    clipped_outputs: tuple[Matrix, ...]  # with ragged rows, each output that has a descriptor
    schedule: Schedule
    groups: Groups
    line_scales: tuple[Any, ...] = ()  # of each N segment


@gluon.jit
def grouped_gemm(
    arguments: Arguments, side_inputs: bl.TilePrefetcher, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr
) -> None:
    loader = group_loader(arguments.k_segments, side_inputs, CONFIG)
    mainloop = scaled_mainloop(loader.ring, (), arguments.line_scales, arguments.schedule, CONFIG)
    stores = ()
    for _ in gl.static_range(len(CONFIG.by_consumer)):
        store = epilogue_store(arguments.inputs, arguments.outputs, (), CONFIG, EPILOGUE)
        stores += (ragged_rows_store(store, arguments.clipped_outputs) if CONFIG.ragged == "m" else store,)
    run_pipeline(group_scheduler(arguments.schedule, arguments.groups, CONFIG), loader, mainloop, stores, CONFIG)
