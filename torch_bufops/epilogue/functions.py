"""Device functions behind the operations that Triton lacks, or has only in a slow form."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _instruction(PTX: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    return _instruction("tanh.approx.f32 $0, $1;", x)


@gluon.jit
def sigmoid(x: gl.tensor) -> gl.tensor:
    # Not by tanh, which is one instruction shorter but loses the small values that a later log needs.
    return _instruction("rcp.approx.ftz.f32 $0, $1;", 1.0 + _instruction("ex2.approx.ftz.f32 $0, $1;", x * -1.44269504))


@gluon.jit
def _erfc_of_magnitude(x: gl.tensor) -> gl.tensor:
    """erfc(|x|) within 6e-7. The minimax exponent falls monotonically, so large inputs need no clamp."""
    t = gl.abs(x)
    slope = (((-0.002944157226 * t + 0.029590040445) * t - 0.148665621877) * t - 0.918509364128) * t - 1.627889037132
    return _instruction("ex2.approx.ftz.f32 $0, $1;", slope * t)


@gluon.jit
def erf(x: gl.tensor) -> gl.tensor:
    tail = _erfc_of_magnitude(x)
    # Near zero the subtraction cancels, and the first term of the series is better.
    return gl.where(gl.abs(x) < 0.0078125, x * 1.1283791671, gl.where(x < 0, tail - 1.0, 1.0 - tail))


@gluon.jit
def erf_plus_one(x: gl.tensor) -> gl.tensor:
    tail = _erfc_of_magnitude(x)
    return gl.where(x < 0, tail, 2.0 - tail)
