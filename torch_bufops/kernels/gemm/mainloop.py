"""The main loop: it turns the operand ring's slots into accumulators."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from .config import CONSUMERS
from .scheduler import BAND, Work


class WgmmaMainloop(Record):
    """The tensor cores sum all of K. `turns` orders ping-pong consumers, and keeps staggered ones apart."""

    @gluon.jit
    def multiply(self, position: gl.tensor, work: Work, turn: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
        """The sum over the work's slots from `position` on, as an accumulator for each of the consumer's bands."""
        steps = work.steps
        LEADS: gl.constexpr = CONFIG.stagger > 0 and CONFIG.consumer == 0
        if CONFIG.tiling.pingpong:
            self.turns.wait(turn)
        totals = ()
        for _ in gl.static_range(CONFIG.bands):
            totals += (bl.accumulator(BAND, CONFIG.tiling.columns, CONFIG.tiling.itemsize),)
        # Outside the loop the compiler sees that the first step adds to zeros, and spends no instruction on them.
        totals = self._start_step(position, totals, CONFIG)
        self._fall_behind(0, steps, turn, CONFIG)
        for step in range(1, steps):
            totals = self._start_step(position + step, totals, CONFIG)
            self.ring.release(position + step - 1)
            self._fall_behind(step, steps, turn, CONFIG)
        if LEADS:
            self.turns.wait(turn)
        if LEADS or CONFIG.tiling.pingpong:
            self.turns.allow(turn + 1)  # while the last step's MMAs are still in flight
        results = bl.mma_result(totals)
        self.ring.release(position + steps - 1)
        return results

    @gluon.jit
    def _start_step(self, position: gl.tensor, totals: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
        """Issue one step's MMAs, and wait for those of the step before."""
        bands, panels = self.ring.wait(position)
        issued = ()
        for band in gl.static_range(CONFIG.bands):
            a, b = bands[CONFIG.first_band + band], panels[CONFIG.panel]
            issued += (bl.mma(a, b, totals[band], True, CONFIG.a_transposed, CONFIG.b_transposed),)
        return bl.mma_wait(issued, CONFIG.bands)

    @gluon.jit
    def _fall_behind(self, step: gl.tensor, steps: gl.tensor, turn: gl.tensor, CONFIG: gl.constexpr) -> None:
        """The second staggered consumer keeps its last steps until the first has issued all of its own."""
        if CONFIG.stagger > 0 and CONFIG.consumer == 1:  # noqa: SIM102  # known at compile time, unlike the next
            if step == gl.maximum(steps - 1 - CONFIG.stagger, 0):
                self.turns.wait(turn)
                self.turns.allow(turn + 1)


@builtin
def wgmma_mainloop(ring: bl.Ring, constants: Any) -> WgmmaMainloop:
    config = constants.source
    return WgmmaMainloop(ring=ring, turns=bl.turns(CONSUMERS) if config.tiling.pingpong or config.stagger else ())
