"""Deal the tiles of a matrix to the blocks of a persistent grid."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..toolchain.frontend import Record, builtin, emit


class TileSchedule(Record):
    """This block's share: tiles `0` to `count - 1`. Every role that asks gets the same answers."""

    @builtin
    def origin(self, index: Any) -> tuple[gl.tensor, gl.tensor]:
        """The first row and column of one of this block's tiles."""
        return emit(_origin, index, self.down, self.across, self.tile, self.group)


@builtin
def tile_schedule(shape: tuple[Any, Any], tile: tuple[int, int], group: int = 1) -> TileSchedule:
    """Cover `shape`, rasterizing `group` rows of tiles together so that they share operands in L2."""
    if len(shape) != 2 or len(tile) != 2 or not all(isinstance(size, int) and size > 0 for size in (*tile, group)):
        raise ValueError(
            f"tile_schedule: needs a shape of 2 sizes, not {len(shape)}, and a tile of 2 sizes and a group that are "
            f"positive and known at compile time, not [{', '.join(map(str, tile))}] and {group}"
        )
    down, across, count = emit(_share, shape, tile)
    return TileSchedule(down=down, across=across, count=count, tile=tile, group=group)


@gluon.jit
def _share(shape: gl.tuple, tile: gl.tuple) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    down, across = _tiles(shape[0], tile[0]), _tiles(shape[1], tile[1])
    return down, across, _tiles(down * across - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def _tiles(extent: gl.tensor, size: gl.tensor) -> gl.tensor:
    """Rounds up without overflowing near 2^31."""
    length = gl.to_tensor(extent)
    return gl.where(length > 0, (length - 1) // size + 1, 0).to(gl.int32)


@gluon.jit
def _origin(
    index: gl.tensor, down: gl.tensor, across: gl.tensor, tile: gl.tuple, GROUP: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    number = gl.program_id(0) + index * gl.num_programs(0)
    group, within = number // (GROUP * across), number % (GROUP * across)
    height = gl.minimum(down - group * GROUP, GROUP)
    # Every other group runs backwards, and so starts on the columns that are still in L2.
    column = gl.where(group % 2 == 1, across - 1 - within // height, within // height)
    return (group * GROUP + within % height) * tile[0], column * tile[1]
