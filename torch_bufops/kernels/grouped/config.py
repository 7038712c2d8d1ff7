"""The compile-time side of a grouped GEMM."""

from dataclasses import dataclass

from ...runtime.launch import LAUNCH_REGISTERS
from ..fp8.config import Fp8Config
from ..gemm.config import Config


@dataclass(frozen=True)
class GroupedConfig(Config):
    ragged: str = "m"
    gathers_a: bool = False
    gathers_b: bool = False

    @property
    def gathers(self) -> bool:
        return self.gathers_a or self.gathers_b

    @property
    def fewest_steps(self) -> int:
        """A tile's K steps are a multiple of this."""
        return self.promoted_steps or 1

    @property
    def splits_k(self) -> bool:
        return False

    @property
    def loader_warps(self) -> int:
        """A gathering thread spends about 9 instructions on each copy, so fewer warps would not keep up."""
        return 4 if self.gathers else 1

    @property
    def has_fourth_warpgroup(self) -> bool:
        """For the producers of streamed inputs, where the loader takes a whole one."""
        return self.gathers and self.streamed_inputs > 0

    @property
    def registers(self) -> tuple[int, int]:
        """A gathering thread holds two registers for each of its rows. Four warpgroups share 512."""
        if not self.gathers:
            return super().registers
        if self.has_fourth_warpgroup:
            return 216, 56
        return (216, 72) if self.gathers_a and self.gathers_b else (224, 56)

    @property
    def input_registers(self) -> int:
        return 24 if self.has_fourth_warpgroup else super().input_registers

    @property
    def launch_registers(self) -> int:
        return 128 if self.has_fourth_warpgroup else LAUNCH_REGISTERS

    @property
    def spill_limit(self) -> int:
        """A gate's gradient, with its sum or its loop over chunks, spills a few words. Half the tile is 25% slower."""
        return 256 if self.laps > 1 or self.span else 0


@dataclass(frozen=True)
class GroupedFp8Config(GroupedConfig, Fp8Config):
    pass
