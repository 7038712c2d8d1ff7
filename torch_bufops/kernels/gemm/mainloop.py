"""The main loop: it turns the operand ring's slots into accumulators."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from .scheduler import BAND


class WgmmaMainloop(Record):
    """Multiplies 16-bit operands from `ring`. Ping-pong consumers take the tensor cores in `turns`."""

    @gluon.jit
    def multiply(
        self, position: gl.tensor, steps: gl.tensor, turn: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr
    ) -> gl.tuple:
        """The sum over `steps` slots from `position` on, as an accumulator for each of the consumer's bands."""
        FIRST_BAND: gl.constexpr = 0 if CONFIG.tiling.pingpong else WHO * CONFIG.bands
        if CONFIG.tiling.pingpong:
            self.turns.wait(turn)
        totals = ()
        for _ in gl.static_range(CONFIG.bands):
            totals += (bl.accumulator(BAND, CONFIG.tiling.columns),)
        for step in range(steps):
            a, b = self.ring.wait(position + step)
            issued = ()
            for band in gl.static_range(CONFIG.bands):
                issued += (
                    bl.mma(a[FIRST_BAND + band], b, totals[band], step > 0, CONFIG.a_transposed, CONFIG.b_transposed),
                )
            totals = bl.mma_wait(issued, CONFIG.bands)
            self.ring.release(position + step - 1, when=step > 0)
        if CONFIG.tiling.pingpong:
            self.turns.allow(turn + 1)  # while the last step's MMAs are still in flight
        results = bl.mma_result(totals)
        self.ring.release(position + steps - 1)
        return results


@builtin
def wgmma_mainloop(ring: bl.Ring, constants: Any) -> WgmmaMainloop:
    tiling = constants.source.tiling
    return WgmmaMainloop(ring=ring, turns=bl.turns(tiling.consumers) if tiling.pingpong else ())
