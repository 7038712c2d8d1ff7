"""The promoting main loop: the tensor cores sum a short interval of K, and that sum is scaled and added in fp32."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from ..gemm.scheduler import BAND, Work


class BlockScales(NamedTuple):
    """One operand's scales, as a matrix of lines or blocks by intervals of K."""

    pointer: Any
    lines: int
    intervals: int
    line_stride: int
    interval_stride: int


class PromotingMainloop(Record):
    """For cooperative consumers: while one adds up a piece, the tensor cores work for the other."""

    @gluon.jit
    def multiply(self, position: gl.tensor, work: Work, turn: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
        """The sum over the work's slots from `position` on, as an accumulator for each of the consumer's bands."""
        STEPS: gl.constexpr = CONFIG.promoted_steps
        COUNT: gl.constexpr = CONFIG.bands * CONFIG.pieces
        part = bl.mma_result(bl.accumulator(BAND, CONFIG.piece, 1))
        LAYOUT: gl.constexpr = part.type.layout
        totals = ()
        for _ in gl.static_range(COUNT):
            totals += (gl.zeros((BAND, CONFIG.piece), gl.float32, LAYOUT),)
        first = work.first_step // STEPS
        IS_SCALED: gl.constexpr = len(self.scales) > 0
        BY_COLUMNS: gl.constexpr = IS_SCALED and CONFIG.lines_per_scale[1] == 1
        if IS_SCALED:
            upcoming = _load_scales(self.scales, work.origin, first, LAYOUT, CONFIG)
        for interval in range(work.steps // STEPS):
            if IS_SCALED:  # a load takes longer than an interval's first MMAs do, so these come one interval ahead
                current = upcoming
                upcoming = _load_scales(self.scales, work.origin, first + interval + 1, LAYOUT, CONFIG)
            if BY_COLUMNS:
                of_columns = _load_column_scales(self.scales, work.origin, first + interval, LAYOUT, CONFIG)
            promoted = ()
            for index in gl.static_range(COUNT):
                part = self._sum_piece(position + interval * STEPS, part, index, CONFIG)
                term, scale = part, 1.0
                if BY_COLUMNS:
                    term, scale = part * of_columns[index % CONFIG.pieces], current[index // CONFIG.pieces]
                elif IS_SCALED:
                    scale = current[index // CONFIG.pieces] * current[CONFIG.bands + index % CONFIG.pieces]
                promoted += (pinned_fma(term, scale, totals[index]),)
            totals = promoted
        results = ()
        for band in gl.static_range(CONFIG.bands):
            results += (bl.join_columns(totals[band * CONFIG.pieces : (band + 1) * CONFIG.pieces]),)
        return results

    @gluon.jit
    def _sum_piece(self, position: gl.tensor, part: gl.tensor, INDEX: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
        """One interval's sum for one piece of one band, in the registers of `part`. The last releases the slots."""
        for step in gl.static_range(CONFIG.promoted_steps):
            # Only the first piece has to wait. Without a wait, ptxas starts the next piece early, and spills.
            bands, panels = self.ring.wait(position + step)
            a = bands[CONFIG.first_band + INDEX // CONFIG.pieces]
            b = panels[CONFIG.panel].subview((INDEX % CONFIG.pieces * CONFIG.piece, 0), (CONFIG.piece, a.shape[1]))
            part = bl.mma(a, b, part, step > 0, False, True)
        part = bl.mma_result(part)
        if CONFIG.bands * CONFIG.pieces - 1 == INDEX:
            for step in gl.static_range(CONFIG.promoted_steps):
                self.ring.release(position + step)
        return part


@builtin
def promoting_mainloop(ring: bl.Ring, scales: tuple[BlockScales, ...]) -> PromotingMainloop:
    return PromotingMainloop(ring=ring, scales=scales)


@gluon.jit
def pinned_fma(term: gl.tensor, scale: gl.tensor, total: gl.tensor) -> gl.tensor:
    """The compiler would sink plain arithmetic to where its result is used, and hold the operands until then."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [term, scale, total], gl.float32, False, 1
    )


@gluon.jit
def _load(scales: BlockScales, lines: gl.tensor, interval: gl.tensor) -> gl.tensor:
    """Past an edge it reads the last scale. Masks and 64-bit offsets took more instructions than the promotion."""
    start = gl.minimum(interval, scales.intervals - 1) * scales.interval_stride
    return gl.load(scales.pointer + (start + gl.minimum(lines, scales.lines - 1) * scales.line_stride))


@gluon.jit
def _first_column(origin: gl.tuple, PIECE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    """Within the piece's own N segment."""
    return origin[2] + (CONFIG.panel * CONFIG.width + PIECE * CONFIG.piece % CONFIG.width)


@gluon.jit
def _load_scales(
    scales: gl.tuple, origin: gl.tuple, interval: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Those of each band of `a`; then those of each piece of `b`, if a piece has just one."""
    loaded = ()
    for band in gl.static_range(CONFIG.bands):
        row = origin[1] + (CONFIG.first_band + band) * BAND
        if CONFIG.lines_per_scale[0] == 1:
            loaded += (_load(scales[0], row + gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT)), interval)[:, None],)
        else:
            loaded += (_load(scales[0], row // CONFIG.lines_per_scale[0], interval),)
    for piece in gl.static_range(CONFIG.pieces if CONFIG.lines_per_scale[1] > 1 else 0):
        block = _first_column(origin, piece, CONFIG) // CONFIG.lines_per_scale[1]
        loaded += (_load(scales[1 + piece * CONFIG.piece // CONFIG.width], block, interval),)
    return loaded


@gluon.jit
def _load_column_scales(
    scales: gl.tuple, origin: gl.tuple, interval: gl.tensor, LAYOUT: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Of each piece of `b`, where each column has its own. They take too many registers to be loaded ahead."""
    loaded = ()
    for piece in gl.static_range(CONFIG.pieces):
        columns = _first_column(origin, piece, CONFIG) + gl.arange(0, CONFIG.piece, gl.SliceLayout(0, LAYOUT))
        loaded += (_load(scales[1 + piece * CONFIG.piece // CONFIG.width], columns, interval)[None, :],)
    return loaded
