"""Find the outputs of a launch that only go into a KV cache, by `index_copy_` or `cache[:, :, positions] = ...`."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy
import torch
from torch.fx import Node

from ....epilogue.spec import Output
from ....kernels.decode.gemm_problem import CacheWrite
from ....kernels.gemm.call import specs_in
from ....toolchain.inductor import assert_on_device, trace_before
from ....toolchain.origin import stream_of
from ..epilogues.regions.nodes import RESHAPES, add_call, aten, example, is_tensor, is_view, reachable, shape_of

_REARRANGEMENTS = (*RESHAPES, aten.permute.default, aten.clone.default)
_OUT_OF_RANGE = "index out of bounds: a position lies outside the cache"


class FoundWrite(NamedTuple):
    write: CacheWrite
    item: Node  # the launch's output
    put: Node  # the `index_put` that takes it
    cache: Node
    positions: Node  # of all tokens, or of the first


def cache_writes(call: Node) -> Iterator[FoundWrite]:
    kinds = [output for spec in specs_in(str(call.args[3])) for output in spec.outputs]
    indices: list[Any] = [item.args[1] for item in call.users]
    for item, index in zip(call.users, indices, strict=True):
        if indices.count(index) == 1 and (found := _write_of(item, index, kinds[index])):
            yield found


def _write_of(item: Node, index: int, kind: Output) -> FoundWrite | None:
    path = [item]
    while len(path[-1].users) == 1 and (user := next(iter(path[-1].users))).target in _REARRANGEMENTS:
        path.append(user)
    if len(path[-1].users) != 1 or user.target is not aten.index_put.default or kind.axes != "mn":
        return None
    put: Any = user
    cache, by_axis, values, *accumulate = put.args
    given = [(axis, each) for axis, each in enumerate(by_axis) if each is not None]
    if values is not path[-1] or any(accumulate) or put.kwargs or len(given) != 1 or len(kind.values) != 1:
        return None
    ((axis, indices),) = given
    if not _is_updated_in_place(cache, put) or example(indices).dtype not in (torch.int64, torch.int32):
        return None
    sizes, tokens = shape_of(cache), shape_of(indices)
    if not all(size.is_Integer for size in shape_of(values)):  # so only the cache's length may be dynamic
        return None
    missing = (1,) * (len(sizes) - example(values).dim())  # an assignment drops leading axes of size 1
    if len(tokens) != 1 or (*missing, *shape_of(values)) != (*sizes[:axis], *tokens, *sizes[axis + 1 :]):
        return None
    first = _first_of_a_run(indices)
    axes = _axes_of(_origins(path, kind).reshape(*missing, *example(values).shape), example(item).shape[0], axis)
    if example(indices).device != example(cache).device:
        return None
    if not axes or _depends_on(first or indices, item.all_input_nodes[0]) or stream_of(put) != stream_of(item):
        return None
    write = CacheWrite(index, *axes, axis, int(tokens[0]), consecutive=first is not None)
    return FoundWrite(write, item, put, cache, first or indices)


def _is_updated_in_place(cache: Node, put: Node) -> bool:
    """Whether `cache` is an input whose old contents nothing else reads, and which ends up as `put`."""
    copies = [user for user in cache.users if user.target is aten.copy_.default and user.args == (cache, put)]
    readers = set(reachable(cache, lambda user: False))
    is_returned = any(user.op == "output" for user in reachable(put, is_view))
    return cache.op == "placeholder" and len(copies) == 1 and readers == {put, *copies} and not is_returned


def _first_of_a_run(indices: Node) -> Node | None:
    """`start`, where the indices are `arange(tokens) + start`. Reading it spares the launch that would add them."""
    if indices.target is not aten.add.Tensor or indices.kwargs or not all(map(is_tensor, indices.args)):
        return None
    terms: Any = indices.args
    for run, start in (terms, terms[::-1]):
        counts = run.target is torch.ops.prims.iota.default and (run.kwargs["start"], run.kwargs["step"]) == (0, 1)
        is_one_index = shape_of(start) in ((), (1,)) and example(start).dtype in (torch.int64, torch.int32)
        if counts and is_one_index and example(start).device == example(indices).device:
            return start
    return None


def _origins(path: list[Node], kind: Output) -> numpy.ndarray:
    """For each element at the end of `path`, its place in the product, counted row by row."""
    shape = tuple(example(path[0]).shape)
    origins = numpy.arange(math.prod(shape))
    if kind.parts:
        places = [part.place for part in kind.parts]
        origins = numpy.moveaxis(origins.reshape(kind.part_sizes(shape)), sorted(places), places)
    origins = origins.reshape(shape)
    for node in path[1:]:
        order: Any = node.args[-1]
        is_permute = node.target is aten.permute.default
        origins = origins.transpose(order) if is_permute else origins.reshape(tuple(example(node).shape))
    return origins


def _axes_of(origins: numpy.ndarray, rows: int, position_axis: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The axes that the product's rows run along, and those of its columns, if it only splits the two."""
    long = [axis for axis, size in enumerate(origins.shape) if size > 1]
    long.sort(key=lambda axis: -origins.take(1, axis).flat[0])
    if not numpy.array_equal(numpy.moveaxis(origins, long, range(len(long))).ravel(), numpy.arange(origins.size)):
        return None
    for count in range(len(long)):
        if math.prod(origins.shape[axis] for axis in long[:count]) == rows and position_axis not in long[count:]:
            return tuple(dict.fromkeys([*long[:count], position_axis])), tuple(long[count:])
    return None


def _depends_on(node: Node, call: Node) -> bool:
    return node is call or (node > call and any(_depends_on(each, call) for each in node.all_input_nodes))


def assert_in_range(writes: Iterable[FoundWrite]) -> None:
    """As each `index_put` would, but in one launch for a device, after the step and ahead of its writes to inputs."""
    by_device: dict[torch.device, dict[tuple[Any, ...], FoundWrite]] = {}
    for each in writes:
        key = each.positions, shape_of(each.cache)[each.write.position_axis], _followers(each.write)
        by_device.setdefault(example(each.cache).device, {})[key] = each
    for distinct in by_device.values():
        own, indices, caches = zip(*((one.write, one.positions, one.cache) for one in distinct.values()), strict=True)
        graph = indices[0].graph
        anchor = max(min(graph.find_nodes(op="call_function", target=aten.copy_.default)), max(indices).next)
        (condition,) = trace_before(anchor, partial(_all_inside, own), indices + caches)
        with graph.inserting_before(anchor):
            add_call(condition, assert_on_device, condition, _OUT_OF_RANGE)


def _followers(write: CacheWrite) -> int:
    return write.tokens - 1 if write.consecutive else 0


def _all_inside(writes: Sequence[CacheWrite], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """`tensors` are the positions of each write, and then the caches."""
    lengths = (cache.shape[write.position_axis] for write, cache in zip(writes, tensors[len(writes) :], strict=True))
    triples = zip(writes, lengths, tensors, strict=False)
    inside = ((each >= -length) & (each < length - _followers(write)) for write, length, each in triples)
    return [reduce(operator.and_, (each.reshape(()) if each.numel() == 1 else each.all() for each in inside))]
