"""Warn once if a process compiles matmuls and none of them can use our kernels."""

import warnings

from ...epilogue.spec import MATMUL_DTYPES
from ..dynamo import Editor
from ..options import Options
from .advice import USE_16_BITS, USE_HOPPER

_is_settled = False  # a graph could use them, or the warning was given


def warn_if_unserved(editor: Editor, options: Options) -> None:
    global _is_settled
    steps = editor.find("linear", "matmul", "einsum", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
    # RoPE's angles are an outer product in float32, whatever the model's type.
    results = [step.result.example for step in steps if step.source.shape[-1:] != (1,)]
    if _is_settled or not results:
        return
    _is_settled = True
    on_hopper = [each for each in results if options.runs_kernels_on(each.device)]
    if not any(each.dtype in MATMUL_DTYPES for each in on_hopper):
        cause = (
            f"are in {on_hopper[0].dtype}. {USE_16_BITS}" if on_hopper else f"run on {results[0].device}. {USE_HOPPER}"
        )
        warnings.warn(f"bufops: no kernel of ours can serve this model, whose matmuls {cause}", stacklevel=1)
