"""`bufops::_run_strips` runs a row program in one pass. It stands where autograd is done."""

from collections.abc import Sequence

import torch

from ..epilogue.rows import parse_rows
from ..epilogue.table import NAMED_DTYPES
from ..kernels.strips.template import kernel
from ..runtime.native import operators

Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define(
    "_run_strips(Tensor[] inputs, str[] dtypes, str program, bool forced, bool timed, SymInt samples) -> Tensor[]"
)
run_strips = operators._run_strips.default


def new_results(
    inputs: Sequence[Tensor], dtypes: Sequence[str], program: str, forced: bool, timed: bool, samples: int
) -> list[Tensor]:
    rows = parse_rows(program)
    sizes = dict(zip("bmn", (samples, *rows.extent_of(each.shape for each in inputs)), strict=True))
    shapes = ([sizes[axis] for axis in each.port.axes] for each in rows.outputs)
    return [inputs[0].new_empty(shape, dtype=NAMED_DTYPES[dtype]) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _run_strips(
    inputs: Sequence[Tensor], dtypes: Sequence[str], program: str, forced: bool, timed: bool, samples: int
) -> list[Tensor]:
    results = new_results(inputs, dtypes, program, forced, timed, samples)
    kernel(program, forced, timed)(*inputs, *results)
    return results


_library.impl("_run_strips", _run_strips, "CompositeExplicitAutograd")
torch.library.register_fake(run_strips, new_results, lib=_library)
