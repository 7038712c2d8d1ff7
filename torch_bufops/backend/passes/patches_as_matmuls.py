"""A convolution whose windows tile the image, as a vision transformer's first layer does, is a matmul over patches.

cuDNN first pads three channels to eight, in a copy of its own, and then multiplies the padding too.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from ...epilogue.spec import MATMUL_DTYPES
from ...runtime.views import ALIGNED_COLUMNS
from ...toolchain.inductor import inline, suggest_memory_format
from ..options import Options
from .epilogues.regions.nodes import aten, example, shape_of

Tensor = torch.Tensor


def rewrite(graph: Graph, options: Options) -> None:
    for target, body, first in (
        (aten.convolution.default, _forward, 0),
        (aten.convolution_backward.default, _backward, 1),
    ):
        for node in graph.find_nodes(op="call_function", target=target):
            images, weight, _, *settings = node.args[first:]
            if options.runs_kernels_on(example(images).device) and _tiles(images, weight, *settings[:6]):
                inline(node, partial(body, node.meta["val"]))


def _tiles(images: Node, weight: Node, stride: Any, padding: Any, dilation: Any, transposed: bool, *more: Any) -> bool:
    (_, channels, *window), sizes = shape_of(weight), shape_of(images)[2:]
    if example(weight).dtype not in MATMUL_DTYPES or not all(size.is_Integer for size in (*shape_of(weight), *sizes)):
        return False
    plain = not transposed and more[1] == 1 and not any(padding) and set(dilation) == {1}
    whole = len(sizes) == len(window) and all(size % step == 0 for size, step in zip(sizes, window, strict=True))
    is_empty = 0 in (*shape_of(images), *shape_of(weight))
    return plain and whole and list(stride) == window and channels % ALIGNED_COLUMNS != 0 and not is_empty


def _forward(old: Tensor, images: Tensor, weight: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    result = torch.nn.functional.linear(_aligned(_patches(images, weight)), _aligned(weight.flatten(1)), bias)
    return _like(old, result.view(old.shape[0], *old.shape[2:], old.shape[1]).movedim(-1, 1))


def _backward(old: Any, gradient: Tensor, images: Tensor, weight: Tensor, *settings: Any) -> list[Tensor | None]:
    rows, length = gradient.movedim(1, -1).flatten(0, -2), math.prod(weight.shape[1:])
    of_images, of_weight, of_bias = settings[-1]
    results: list[Tensor | None] = [None, None, rows.sum(0) if of_bias else None]
    if of_images:
        order, split = _patch_order(images, weight)
        patches = (rows @ _aligned(weight.flatten(1)))[:, :length].reshape([split[axis] for axis in order])
        results[0] = _like(old[0], patches.permute([*map(order.index, range(len(order)))]).reshape(images.shape))
    if of_weight:
        results[1] = _like(old[1], (rows.T @ _aligned(_patches(images, weight)))[:, :length].reshape(weight.shape))
    return results


def _patch_order(images: Tensor, weight: Tensor) -> tuple[list[int], list[int]]:
    """The images' shape with each axis split into windows, and the order that gathers each window."""
    pairs = [(size // step, step) for size, step in zip(images.shape[2:], weight.shape[2:], strict=True)]
    split = [*images.shape[:2], *(size for pair in pairs for size in pair)]
    return [0, *range(2, len(split), 2), 1, *range(3, len(split), 2)], split


def _patches(images: Tensor, weight: Tensor) -> Tensor:
    order, split = _patch_order(images, weight)
    return images.reshape(split).permute(order).reshape(-1, math.prod(weight.shape[1:]))


def _aligned(matrix: Tensor) -> Tensor:
    extra = -matrix.shape[1] % ALIGNED_COLUMNS
    return torch.nn.functional.pad(matrix, (0, extra)) if extra else matrix


def _like(old: Tensor, new: Tensor) -> Tensor:
    """With the strides that the rest of the graph expects. Inductor folds this copy into whatever reads it."""
    return new.contiguous(memory_format=suggest_memory_format(old))
