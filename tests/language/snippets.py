"""Turn a few lines of kernel code into a kernel, to run or to see refused."""

import textwrap

import pytest
import torch
from triton.compiler.errors import CompilationError

from torch_bufops.check import simulate
from torch_bufops.toolchain.compiler import compile_kernel
from torch_bufops.toolchain.frontend import load_source

PRELUDE = '''
import torch_bufops.language as bl

@bl.jit
def places(SHAPE: bl.constexpr, LAYOUT: bl.constexpr):
    if len(SHAPE) == 1:
        return bl.arange(0, SHAPE[0], LAYOUT)
    else:
        rows = bl.arange(0, SHAPE[0], bl.SliceLayout(1, LAYOUT))
        return rows[:, None] * SHAPE[1] + bl.arange(0, SHAPE[1], bl.SliceLayout(0, LAYOUT))[None, :]

@bl.jit
def read(pointer, SHAPE: bl.constexpr):
    return bl.load(pointer + places(SHAPE, bl.register_layout(pointer.dtype.element_ty, SHAPE)))

@bl.jit
def write(pointer, value):
    """Returns the pointer just past what it wrote."""
    LAYOUT: bl.constexpr = value.type.layout
    bl.store(pointer + places(value.shape, LAYOUT), value)
    return pointer + value.numel
'''


def kernel_of(body, helpers="", parameters="x, out, n"):
    head = f"{PRELUDE}\n{textwrap.dedent(helpers)}\n@bl.jit\ndef kernel({parameters}):\n"
    return load_source(head + textwrap.indent(textwrap.dedent(body).strip(), "    ") + "\n").kernel


def launch(kernel, device, *args, blocks=1):
    if device == "cuda":
        kernel[(blocks,)](*args)
    else:
        simulate(kernel, (blocks,), *args)


def numbered(*shape, device="cpu", dtype=torch.int16):
    """Every element differs, so that no misplaced one goes unseen."""
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(device, dtype)


def check_writes(kernel, x, expected, n=2):
    """Run a kernel that reads `x` and writes the tensors in `expected` one after another."""
    flat = torch.cat([each.flatten() for each in expected])
    out = torch.full_like(flat, -7)
    launch(kernel, x.device.type, x, out, n)
    assert torch.equal(out, flat)


def compiled(body, helpers="", x=None, **options):
    tensor = numbered(64, 64)
    return compile_kernel(kernel_of(body, helpers), tensor if x is None else x, tensor, 2, **options)[0]


def refusal(body, helpers="", x=None, **options):
    """The message of the error behind Triton's `CompilationError`."""
    with pytest.raises(CompilationError) as caught:
        compiled(body, helpers, x, **options)
    error = caught.value
    while error.__cause__:
        error = error.__cause__
    return getattr(error, "error_message", None) or str(error)
