"""Which ways to run a launch of matmuls for few rows are worth a timing.

The GPU puts two blocks on one multiprocessor while another stays empty, and the paths from L2 carry little more than
the memory does. So a launch either takes all of the shared memory, or has blocks for both halves of every
multiprocessor. The next kernel's blocks then move in as these end, and load while the last ones finish.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from ...runtime.launch import Launch
from ..hopper import processors
from .gemm_config import Config
from .gemm_plan import ALL_KB, HALF_KB, Streaming, few_row_plan
from .gemm_problem import Group

DEPTHS = (256, 128, 64)
SLICES = (1, 2, 4, 8)
MAX_ROWS_IN_HALF = 16  # of the shared memory; more leave the weights too little of it
MAX_ROWS_SURELY_NARROW = 4
MAX_SLICED_ROWS = {HALF_KB: 64, ALL_KB: 128}  # rows times slices. A narrow tile reads all rows for fewer weights.
DEEP_ENOUGH = 48 * 1024  # bytes of weights in flight: a multiprocessor's share of the bandwidth, times the latency
BUSY_ENOUGH = 0.7  # of the places for blocks, to keep the memory busy
NEARLY_AS_EVEN = 0.96
CLEARLY_UNEVEN = 1.1  # stream-K's blocks over split-K's, at which stream-K is worth its second shared tile
SMALL_SHARE = 64 * 1024  # bytes of weights for each multiprocessor, up to which latency bounds a launch
WAVE_TILE = 256 * 1024  # bytes at most, where each tile is a block and the GPU deals them out as places fall free
MIN_WAVES = 3
ANY_NUMBER = 1 << 20


class Choices:
    def __init__(self, group: Group) -> None:
        self._group, self._processors = group, processors(group.device)
        self._launch = cache(partial(_only_launch, group))

    def candidates(self) -> list[Streaming]:
        """The likeliest winner first."""
        has_room = self._group.rows <= MAX_ROWS_IN_HALF
        halves, wholes = (self._with_shared_tiles(*each) for each in ((HALF_KB, 2), (ALL_KB, 1)))
        small = self._whole_tiles(HALF_KB if has_room else ALL_KB, 1, busy=0) if self._is_small else []
        if not has_room:
            choices = [*small, *wholes, *halves[:1]]
        elif narrow := self._whole_tiles(HALF_KB, 2):
            choices = [*small, *self._in_waves(), *narrow, *halves[: self._group.rows > MAX_ROWS_SURELY_NARROW]]
        else:
            choices = [*small, *self._in_waves(), *(self._whole_tiles(ALL_KB, 1) or wholes[:1]), *halves]
        return list(dict.fromkeys(choices))

    def fallbacks(self) -> list[Streaming]:
        shallow = (Streaming(DEPTHS[-1], shared_kb, False) for shared_kb in (HALF_KB, ALL_KB))
        return [each for each in shallow if all(config.stages >= 2 for config in self._configs(each))]

    @property
    def _is_small(self) -> bool:
        weights = sum(each.span_bytes for problem in self._group.problems for each in problem.b)
        return weights <= SMALL_SHARE * self._processors

    def _with_shared_tiles(self, shared_kb: int, residents: int) -> list[Streaming]:
        """Wide tiles under split-K, and under stream-K where that leaves many places empty."""
        if not (split := self._deepest(Streaming(0, shared_kb, False, 1, residents))):
            return []
        streamed = replace(split, stream_k=True)
        return [split, streamed] if self._blocks(streamed) > CLEARLY_UNEVEN * self._blocks(split) else [split]

    def _whole_tiles(self, shared_kb: int, residents: int, busy: float = BUSY_ENOUGH) -> list[Streaming]:
        """The widest tiles that fill the GPU about as evenly as any, if any do without being shared."""
        blocks = {each: self._blocks(each) for each in self._unshared(shared_kb, residents)}
        least = max(NEARLY_AS_EVEN * max(blocks.values(), default=0), busy * residents * self._processors)
        return [each for each, count in blocks.items() if count >= least][:1]

    def _in_waves(self) -> list[Streaming]:
        for choice in self._unshared(HALF_KB, ANY_NUMBER):
            launch = self._launch(choice)
            pairs = zip(launch.config.each, launch.arguments[0], strict=True)
            if all(config.step_bytes * member.schedule.steps <= WAVE_TILE for config, member in pairs):
                return [choice] if self._blocks(choice) >= MIN_WAVES * 2 * self._processors else []
        return []

    def _unshared(self, shared_kb: int, residents: int) -> Iterator[Streaming]:
        for slices in SLICES:
            choice = self._deepest(Streaming(0, shared_kb, False, slices, residents, whole_tiles=True))
            if choice and slices * self._group.rows <= MAX_SLICED_ROWS[shared_kb]:
                yield choice

    def _deepest(self, choice: Streaming) -> Streaming | None:
        """Long runs of a weight's row suit the memory, and short ones give stages."""
        for deep in (replace(choice, depth=depth) for depth in DEPTHS):
            if all(each.stages >= 2 and each.stages * each.step_bytes > DEEP_ENOUGH for each in self._configs(deep)):
                return deep
        return None

    def _configs(self, choice: Streaming) -> tuple[Config, ...]:
        return self._launch(choice).config.each

    def _blocks(self, choice: Streaming) -> int:
        return self._launch(choice).grid[0]


def _only_launch(group: Group, choice: Streaming) -> Launch:
    return few_row_plan(group, choice).launches[0]
