"""`bufops::_column_sums` runs a row program with sums down its columns. It stands where autograd is done."""

from collections.abc import Sequence

import torch

from ..epilogue.rows import parse_rows
from ..epilogue.table import NAMED_DTYPES
from ..kernels.column_sums.template import kernel
from ..runtime.native import operators

Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define("_column_sums(Tensor[] inputs, str[] dtypes, str program, bool forced, bool timed) -> Tensor[]")
column_sums = operators._column_sums.default


def new_results(inputs: Sequence[Tensor], dtypes: Sequence[str], program: str, *policy: bool) -> list[Tensor]:
    """The first input is a matrix."""
    shapes = (inputs[0].shape[-len(each.port.axes) :] for each in parse_rows(program).outputs)
    return [inputs[0].new_empty(shape, dtype=NAMED_DTYPES[dtype]) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _column_sums(inputs: Sequence[Tensor], dtypes: Sequence[str], program: str, *policy: bool) -> list[Tensor]:
    results = new_results(inputs, dtypes, program)
    kernel(program, *policy)(*inputs, *results)
    return results


_library.impl("_column_sums", _column_sums, "CompositeExplicitAutograd")
torch.library.register_fake(column_sums, new_results, lib=_library)
