"""A K step of the matmul for few rows, where the weights have 8 bits. They stay so until they are in shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...language.attention_parts import chained_mma, mma_finish, operand_layout


@gluon.jit
def add_products(weights: gl.tuple, rows: bl.buffer, totals: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """`totals` are tensors, one for each buffer of weights. The products are complete on return."""
    issued, added = (), ()
    if CONFIG.row_itemsize == 1:  # the tensor cores keep few bits of an FP8 sum, so each step's is added in fp32
        for index in gl.static_range(len(totals)):
            zeros = bl.accumulator(weights[index].shape[0], rows.shape[0], 1)
            issued += (bl.mma(weights[index], rows, zeros, False, False, True),)
        parts = bl.mma_result(issued)
        for index in gl.static_range(len(totals)):
            added += (totals[index] + parts[index],)
    else:
        widened = ()
        for index in gl.static_range(len(totals)):
            stored = bl.to_tensor(weights[index], operand_layout(rows.shape[0]), writable=True)
            widened += (_widened(stored, rows.dtype),)
            issued += (chained_mma(widened[index], rows, totals[index], True, True),)
        added = mma_finish(issued + widened)[: len(totals)]
    return added


@gluon.jit
def _widened(stored: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    if stored.dtype.is_fp8():  # straight to bfloat16, each element would queue for the slow conversion unit
        return stored.to(gl.float16).to(gl.float32).to(DTYPE)
    else:
        return stored.to(DTYPE)
