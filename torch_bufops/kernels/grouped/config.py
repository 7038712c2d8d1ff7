"""The compile-time side of a grouped GEMM."""

from dataclasses import dataclass

from ..access import Access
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
    def splits_k(self) -> bool:
        return False

    @property
    def streamed(self) -> tuple[Access, ...]:
        """The outputs that TMA stores."""
        return tuple(access for access in self.outputs if access.by_tma)

    @property
    def loader_warps(self) -> int:
        """All producers share one warpgroup, in which each consumer's streamed inputs take a warp."""
        return 1 if not self.gathers else 2 if self.streamed_inputs else 4

    @property
    def registers(self) -> tuple[int, int]:
        """A gathering thread holds a register for each of its rows."""
        return (224, 56) if self.gathers else super().registers
