"""How tiles reach the blocks of the persistent grid.

Where the host knows their lengths, they are dealt in a fixed order. Under block lists it does not, so each producer
claims the next tile from a counter when it is ready, and hands its consumers a ticket. No result depends on the order.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from .lists import SIDE, Lists, slice_of
from .schedule import Schedule, place_of, tile_origin, waves

_LANES = gl.constexpr(32)


@gluon.jit
def tickets_for(CONFIG: gl.constexpr) -> gl.base_value:
    if CONFIG.listed:
        fields = ()
        for _ in gl.static_range(3):
            fields += (bl.alloc(gl.int32, (2, _LANES), bl.PLAIN),)
        return bl.ring(fields, CONFIG.tiling.consumers)
    else:
        return ()


@gluon.jit
def _issue(tickets: bl.Ring, wave: gl.tensor, origin: gl.tuple) -> None:
    fields = ()
    for index in gl.static_range(3):
        fields += (gl.full([_LANES], origin[index], gl.int32, gl.BlockedLayout([1], [_LANES], [1], [0])),)
    tickets.put(wave, fields)


@gluon.jit
def _redeem(tickets: bl.Ring, wave: gl.tensor) -> gl.tuple:
    """A tile's origin. Its row is negative once there are no more."""
    batch, head, row = tickets.take(wave, gl.BlockedLayout([1], [_LANES], [4], [0]))
    return gl.max(batch, 0), gl.max(head, 0), gl.max(row, 0)


@gluon.jit
def load_tiles(
    LOAD: gl.constexpr, arguments: gl.tuple, tickets: bl.Ring, lists: Lists, schedule: Schedule, CONFIG: gl.constexpr
) -> None:
    """A producer: calls LOAD for each of this block's tiles, which returns the ring's next step."""
    position = 0
    bl.follow_previous_kernel()
    if CONFIG.listed:
        wave, unit = 0, gl.program_id(0)
        while unit < schedule.all_heads * schedule.tiles:
            batch, head, rank = place_of(schedule, unit)
            query_head = head * schedule.group if CONFIG.by_keys else head
            origin = (batch, head, gl.load(lists.order + slice_of(lists, batch, query_head) + rank) * SIDE)
            _issue(tickets, wave, origin)
            position = LOAD(position, wave, origin, *arguments, CONFIG)
            unit = gl.num_programs(0) + gl.atomic_add(lists.counter, 1, sem="relaxed")
            wave += 1
        _issue(tickets, wave, (0, 0, -1))
    else:
        for wave in range(waves(schedule)):
            position = LOAD(position, wave, tile_origin(schedule, wave, CONFIG), *arguments, CONFIG)


@gluon.jit
def for_each_tile(
    CONSUME: gl.constexpr,
    first_state: gl.base_value,
    arguments: gl.tuple,
    tickets: bl.Ring,
    schedule: Schedule,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> gl.tuple:
    """Calls CONSUME for each of this block's tiles. Both return the ring's next step and the next state."""
    position, state = 0, first_state
    bl.follow_previous_kernel()
    if CONFIG.listed:
        wave, ticket = 0, _redeem(tickets, 0)
        while ticket[2] >= 0:
            position, state = CONSUME(position, state, wave, ticket, *arguments, WHO, CONFIG, PROGRAMS)
            wave += 1
            ticket = _redeem(tickets, wave)
    else:
        for wave in range(waves(schedule)):
            origin = tile_origin(schedule, wave, CONFIG)
            position, state = CONSUME(position, state, wave, origin, *arguments, WHO, CONFIG, PROGRAMS)
    return position, state


@gluon.jit
def consume_tiles(
    CONSUME: gl.constexpr,
    arguments: gl.tuple,
    tickets: bl.Ring,
    schedule: Schedule,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> None:
    """A consumer that finishes each tile. The first argument is its store queue, and its state that one's next step."""
    for_each_tile(CONSUME, gl.to_tensor(0), arguments, tickets, schedule, WHO, CONFIG, PROGRAMS)
    arguments[0].drain()
