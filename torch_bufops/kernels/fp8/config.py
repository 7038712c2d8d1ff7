"""The compile-time side of an FP8 GEMM."""

from dataclasses import dataclass, field, replace

from ...epilogue.fp8 import SCALE_BLOCK, STRIP, Fp8, lines_per_scale
from ...toolchain.drift import SPILLS_SOONER
from ..access import Access
from ..gemm.config import Config, Tiling

# A promoting consumer waits for each of its MMAs, so the tensor cores stay busy only if two consumers cooperate.
GENERAL_PROMOTING_TILINGS = (
    Tiling(128, 256, 128, pingpong=False, itemsize=1),
    Tiling(128, 128, 128, pingpong=False, itemsize=1),
    Tiling(128, 64, 128, pingpong=False, itemsize=1),
)
PROMOTING_TILINGS = (
    Tiling(256, 128, 128, pingpong=False, itemsize=1),
    *GENERAL_PROMOTING_TILINGS,
    Tiling(64, 128, 128, pingpong=False, panels=2, itemsize=1),
)
_WORKING_REGISTERS = 48  # that a consumer needs beside its sums and what it loads ahead
_APPLIED = Access(4, False, False, False, False, applied=True)


@dataclass(frozen=True)
class Fp8Config(Config):
    fp8: Fp8 = field(kw_only=True)
    factors: tuple[tuple[int, ...], ...] = ()  # for each N segment, the inputs that the main loop applies
    scales: tuple[tuple[Access, ...], ...] = ()  # how it reaches them

    @property
    def promoted_steps(self) -> int:
        return self.fp8.interval // self.tiling.depth

    @property
    def piece(self) -> int:
        """Columns of one promoted MMA. Its sum takes registers beside the accumulators."""
        return min(self.tiling.columns, SCALE_BLOCK)

    @property
    def pieces(self) -> int:
        """Of a band."""
        return self.tiling.columns // self.piece

    @property
    def lines_per_scale(self) -> tuple[int, int]:
        return lines_per_scale(self.fp8.a_scales), lines_per_scale(self.fp8.b_scales)

    @property
    def stagger(self) -> int:
        return 0 if self.promoted_steps else super().stagger

    @property
    def registers(self) -> tuple[int, int]:
        return 240, 24

    @property
    def prefetched_chunks(self) -> int:
        """The vectors of a whole wide tile may spill."""
        spare = max(0, self._spare_registers - self.span // 4 - self.scale_registers)
        return min(super().prefetched_chunks, spare // max(1, self.vector_registers))

    @property
    def vectors_ahead(self) -> int:
        return 0 if SPILLS_SOONER and self.crowded else super().vectors_ahead

    def fitted(self, instructions: float) -> "Fp8Config | None":
        if self.fp8.interval and (self.tiling.pingpong or self.fp8.interval % self.tiling.depth):
            return None
        if self.fp8.has_blocks and self.width < self.piece:
            return None  # a piece takes the scales of one N segment
        if self._spare_registers < 0:
            return None
        if self.crowded and any(each.grouped for each in self.outputs):
            return None  # the maxima for the next scales spill
        scaled = self._with_scales_applied()
        config = Config.fitted(scaled, instructions - sum(map(len, scaled.factors)))
        return config if config and config.stages > self.promoted_steps else None

    def _with_scales_applied(self) -> "Fp8Config":
        """By the main loop, if they fit beside its sums. Otherwise the epilogue loads them a chunk at a time."""
        applied = [index for each in self.factors for index in each]
        inputs = tuple(_APPLIED if index in applied else each for index, each in enumerate(self.inputs))
        scales = tuple(tuple(self.inputs[index] for index in each) for each in self.factors)
        config = replace(self, inputs=inputs, scales=scales)
        fits = config.scale_registers + config.vector_registers <= self._spare_registers and not self.crowded
        return config if fits else replace(self, factors=())

    @property
    def vector_registers(self) -> int:
        """That the epilogue's column vectors take for each chunk."""
        return sum(self.chunk // 4 for each in self.inputs if each.has_columns and not each.has_rows)

    @property
    def scale_registers(self) -> int:
        return sum(self.width // 4 for segment in self.scales for each in segment if each.has_columns)

    @property
    def _spare_registers(self) -> int:
        return self.registers[0] - self._summing_registers - _WORKING_REGISTERS

    @property
    def _summing_registers(self) -> int:
        """That a thread holds through the main loop."""
        column_scales = self.tiling.columns // 2 if self.fp8.b_scales == STRIP else 0  # and their offsets
        return (self.bands * self.tiling.columns + self.piece * bool(self.promoted_steps)) // 2 + column_scales
