"""Decide whether our kernel can run one attention, and whether it should."""

import math
from dataclasses import dataclass, replace

import torch
from torch.fx import Node

from ....epilogue.builder import Builder, Unsupported, Value
from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.attention.programs import derivative
from ....kernels.attention.recipe import MAX_HEAD_SIZE, Recipe
from ....runtime.tuning import NoKernel
from ...options import Options
from ..masks import edits
from ..masks.consumers import gradient_may_be_a_slice
from ..masks.internals import example, fixed, hinted, typical_value
from ..masks.patterns import ALL_TRUE, CAUSAL
from ..masks.program import Program
from . import operands
from .contest import Contest
from .expressions import Side, shape_of, to_value
from .found import Found
from .hazards import faults_in_cudnn, is_returned_by_position
from .masking import Masking

REQUIRED_GAIN = 1.01  # over PyTorch's kernel; timing is no finer than this
SMALLEST_UNTIMED = (64, 128)  # queries and keys; below these, most of a tile would be padding


@dataclass(frozen=True)
class Decision:
    found: Found
    recipe: Recipe
    inputs: list[Side]
    heads_inner: bool
    gradient_orders: str
    tilings: list[str]  # forward, and backward if there is one
    times: list[float] | None = None  # ours and PyTorch's
    objection: str = ""  # why PyTorch's fused kernel serves instead


class Planner:
    def __init__(self, program: Program, options: Options) -> None:
        self._program, self._options, self._masking = program, options, Masking(program)

    def decide(self, original: Found) -> Decision:
        """Raises Unsupported, with the reason, where the graph should stay as it is."""
        result = example(original.last)
        if not self._options.runs_kernels_on(result.device):
            raise Unsupported(f"kernels need a Hopper GPU, and this is on {result.device}")
        if result.dtype not in MATMUL_DTYPES or example(original.first).dtype != result.dtype:
            raise Unsupported("kernels need both products in bfloat16, or both in float16")
        found = operands.ungrouped(self._program, original)
        q, k, v = attending = operands.attending(edits.on_examples, found, example)
        if not all(0 < (fixed(each.shape[3]) or 0) <= MAX_HEAD_SIZE for each in (q, v)):
            raise Unsupported(f"kernels need head sizes from 1 to {MAX_HEAD_SIZE}")
        if not all(map(hinted, (*q.shape, *k.shape))):
            raise Unsupported("it is empty")
        found = self._masking.separated(found, (shape_of(q)[2], shape_of(k)[2]))
        if found.is_call and found.mask and found.mask.side.example.dtype not in (torch.bool, result.dtype):
            raise Unsupported("autocast may round its mask, which decides what an empty row gives")
        recipe, inputs = self._recipe(found, result.dtype)
        sides = [*inputs, *([found.mask.side] if found.mask else [])]
        self._check_gradients(found, recipe, sides)
        self._check_unchanged(found, sides)

        tensors = [operands.beside_scores(edits.on_examples, found, side, side.example) for side in sides]
        heads_inner = typical_value(q.stride(1)) < typical_value(q.stride(2))
        heads_inner = heads_inner or is_returned_by_position(self._program, found.last)
        mask = tensors.pop() if found.mask else None
        contest = Contest(recipe, attending, mask, tensors, heads_inner, result.requires_grad)
        contested = not self._options.force and self._pytorch_can_serve(found, recipe)
        is_small = any(hinted(each.shape[2]) < least for each, least in zip((q, k), SMALLEST_UNTIMED, strict=True))
        if is_small and not (self._options.force or contested or found.is_call):
            raise Unsupported("it is too short to fill the kernel's tiles")
        orders = operands.gradient_orders(original, found) if result.requires_grad else ",,"
        decision = Decision(found, recipe, inputs, heads_inner, orders, [])
        if contested and self._options.deterministic:
            return replace(decision, objection="deterministic mode times nothing, and PyTorch's kernel can serve")
        try:
            tilings = contest.tilings(timed=not self._options.deterministic)
        except NoKernel as refusal:
            raise Unsupported(str(refusal)) from None
        times = contest.times() if contested else None
        if contested and (times is None or times[0] * REQUIRED_GAIN > times[1]):
            objection = "PyTorch's kernel is as fast or faster" if times else "it could not be timed"
            return replace(decision, times=times, objection=objection)
        return replace(decision, tilings=tilings, times=times)

    def _recipe(self, found: Found, dtype: torch.dtype) -> tuple[Recipe, list[Side]]:
        build = Builder()
        inputs: list[Side] = []
        values: dict[tuple[Node, Node | None, bool], Value] = {}

        def value_of(side: Side) -> Value:
            key = side.node, self._program.last_write(side.node, side.reader), side.folded
            if key not in values:
                values[key] = build.input(side.example.dtype, "bmn")
                inputs.append(side)
            return values[key]

        score, mask = to_value(build, found.scores, value_of), found.mask
        fill = -math.inf if mask is None or mask.fill is None else mask.fill
        window, mask_dtype = (found.window.left, found.window.right), mask.side.example.dtype if mask else None
        return Recipe.of(build, score, dtype, window, mask_dtype, fill, zero_empty_rows=found.is_call), inputs

    def _check_gradients(self, found: Found, recipe: Recipe, sides: list[Side]) -> None:
        if not example(found.last).requires_grad:
            return
        if any(side.example.requires_grad for side in sides):
            raise Unsupported("the kernel finds no gradient for a bias")
        sources = any(example(operand.node).requires_grad for operand in found.operands[:2])
        if not found.is_call and sources != example(found.first).requires_grad:
            raise Unsupported("a gradient starts or stops within it")
        derivative(recipe.score)

    def _check_unchanged(self, found: Found, sides: list[Side]) -> None:
        """The kernel reads everything where the second product stood, and its backward does so again at the end."""
        program = self._program
        readers = [Side(operand.node, found.first) for operand in found.operands[:2]]
        for side in (*readers, Side(found.operands[2].node, found.last), *sides):
            later = any(
                program.position[each] > program.position[found.last] for each in program.history(side.node).writers
            )
            if program.may_change(side.node, side.reader, found.last) or (later and example(found.last).requires_grad):
                raise Unsupported(f"`{side.node.name}` may change in place while the kernel still needs it")

    def _pytorch_can_serve(self, found: Found, recipe: Recipe) -> bool:
        if found.is_call:
            return not faults_in_cudnn(self._program, found.last)
        is_standard = recipe.plain and found.mask is None and found.window in (ALL_TRUE, CAUSAL)
        return is_standard and not (
            example(found.last).requires_grad and gradient_may_be_a_slice(self._program, found.last)
        )
