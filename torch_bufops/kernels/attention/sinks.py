"""A sink is one more score in a row's softmax, and has no value. It joins after the last block of keys."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def load_sinks(sinks: gl.tuple, batch: gl.tensor, heads: gl.tensor, queries: gl.tensor, exists: gl.tensor) -> gl.tensor:
    """In the unit of the scores. `sinks` is a pointer, three strides, and one over the variant's scale."""
    pointer, batch_stride, head_stride, query_stride, factor = sinks
    pointers = pointer + batch * batch_stride + heads * head_stride + queries * query_stride
    return gl.load(pointers, exists, 0.0).to(gl.float32) * factor


@gluon.jit
def with_sinks(top: gl.tensor, total: gl.tensor, sinks: gl.tensor, rate: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The rows' new largest scores and total weights, and the factor for the weights of their keys."""
    new_top = gl.where(total == 0, sinks, gl.maximum(top, sinks))
    shrink = gl.where(total == 0, 0.0, gl.exp2((top - new_top) * rate))
    new_total = total * shrink + gl.where(sinks == float("-inf"), 0.0, gl.exp2((sinks - new_top) * rate))
    if not CONFIG.zero_empty_rows:
        new_total = gl.where(total == 0, 0.0, new_total)
    return new_top, new_total, shrink
