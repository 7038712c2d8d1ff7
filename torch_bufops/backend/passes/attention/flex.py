"""The `fuse_flex_attention` rewrite."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ....epilogue.builder import Unsupported
from ....kernels.attention.config import LIST_BLOCK
from ....kernels.attention.problem import sums_shape
from ....kernels.attention.variant import Variant
from ....toolchain.flex import UNLIMITED_BLOCK, FlexCall
from ....toolchain.sizes import as_meta, hint_of
from ...options import Options
from ..epilogues.regions.nodes import example
from ..headroom import Headroom
from . import sparse
from .found import number
from .mods import Reading, Translator, hidden_unless

Tensor = torch.Tensor
LN_2 = math.log(2)  # the operators' logarithms have base 2


def fuse_flex_attention(graph: Graph, options: Options) -> None:
    calls = sparse.calls_of(graph, "flex_attention", "flex_attention_backward")
    sparse.replace_all(calls, partial(_describe, headroom=Headroom(graph), options=options), options)


def _describe(node: Node, headroom: Headroom, options: Options) -> sparse.Replacement:
    call = FlexCall.of(node)
    q, k, v = map(example, call.tensors[:3])
    sparse.check_operands(q, k, v, options)
    if call.kernel_options.get("BACKEND", "AUTO") != "AUTO":
        raise Unsupported("kernel_options names the kernel to use")
    captured = [*call.score_captured, *call.mask_captured]
    translator = Translator(map_arg(captured, example), (q.shape[0], number(q.shape[1]), q.shape[2], k.shape[2]))
    variant = _variant(call, translator, q.dtype)
    if call.joint_graph:  # unlike PyTorch's other kernels, Inductor's holds no float32 sums
        sums = sums_shape(as_meta(q).shape, as_meta(v).shape)
        variant = replace(variant, saves_memory=torch.float32.itemsize * math.prod(sums) > headroom.at(node))
    lists = _lists(call, q) if variant.mask_program else []
    function = partial(_attend, variant, list(translator.readings), len(call.tensors), len(lists))
    return sparse.Replacement(function, [*call.tensors, *lists, *captured])


def _variant(call: FlexCall, translator: Translator, dtype: torch.dtype) -> Variant:
    build = translator.build
    scale, *block_size = map(number, map_arg((call.scale, *call.block_size), example))
    scaled = build("mul", build.accumulator(), scale)
    score = translator.run(call.score_graph, [scaled], [], 0)
    gradient = call.joint_graph and translator.run(call.joint_graph, [scaled], [build.accumulator(1)], 0)
    visible = translator.run(call.mask_graph, [], [], len(call.score_captured))
    variant = Variant.of(build, score, dtype)
    if gradient:
        of_products = build("mul", build.cast(gradient, torch.float32), scale)
        variant = replace(variant, gradient=translator.finish(of_products, dtype, accumulators=2))
    if block_size == [UNLIMITED_BLOCK] * 2 and build.literal(visible):
        return variant
    if any(size % LIST_BLOCK for size in block_size):
        raise Unsupported(f"its BlockMask has a BLOCK_SIZE that is no multiple of {LIST_BLOCK}")
    mask_program = translator.finish(hidden_unless(build, visible), dtype)
    return replace(variant, block_size=(block_size[0], block_size[1]), mask_program=mask_program)


def _lists(call: FlexCall, q: Tensor) -> list[Node | None]:
    lists = call.lists[: 8 if call.joint_graph else 4]
    shapes = [example(each).shape for each in lists[1::2] if each]
    slices = {tuple(map(hint_of, shape[:-2])) for shape in shapes}
    if len(slices) > 1 or not slices <= set(itertools.product(*((1, hint_of(size)) for size in q.shape[:2]))):
        raise Unsupported("its BlockMask does not broadcast to the batches and heads of the queries")
    return lists


def _attend(
    variant: Variant, readings: list[Reading], tensor_count: int, list_count: int, run: Any, *given: Any
) -> Any:
    (q, k, v, *saved), captured = given[:tensor_count], given[tensor_count + list_count :]
    inputs = [each.tensor(captured, (*q.shape[:3], k.shape[2]), q.device) for each in readings]
    lists: list[Tensor] = []
    for at in range(tensor_count, tensor_count + list_count, 2):
        counts, indices = given[at : at + 2]
        lists += [torch.zeros_like(lists[-2]), lists[-1]] if counts is None else [counts[..., None], indices]
    if not saved:
        out, totals, top = sparse.forward(run, variant, (q, k, v), lists, inputs)
        return out, totals / LN_2, top / LN_2
    out, totals, of_out, of_totals = saved
    of_out = torch.zeros_like(out) if of_out is None else of_out
    of_totals = None if of_totals is None else of_totals / LN_2
    return sparse.backward(run, variant, (of_out, q, k, v, out), totals * LN_2, of_totals, lists, inputs)
