"""How the consumers of one block keep step with each other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl


@gluon.jit
def turns_for(CONFIG: gl.constexpr) -> gl.base_value:
    """Barriers that nobody used would be set up, and their memory then taken for a buffer."""
    if CONFIG.tiling.turns:
        return bl.turns(CONFIG.tiling.consumers)
    else:
        return ()


@gluon.jit
def await_turn(turns: bl.Turns, step: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if CONFIG.tiling.turns:
        turns.wait(step * CONFIG.tiling.consumers + WHO)


@gluon.jit
def pass_turn(turns: bl.Turns, step: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr) -> None:
    if CONFIG.tiling.turns:
        turns.allow(step * CONFIG.tiling.consumers + WHO + 1)


@gluon.jit
def skip(
    rings: gl.tuple, turns: bl.Turns, first: gl.tensor, last: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Pass over blocks that only other bands need."""
    for step in range(first, last):
        await_turn(turns, step, WHO, CONFIG)
        pass_turn(turns, step, WHO, CONFIG)
        for index in gl.static_range(len(rings)):
            rings[index].wait(step)
            rings[index].release(step)
