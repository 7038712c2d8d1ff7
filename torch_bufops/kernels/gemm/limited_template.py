"""The template of a GEMM that ends at a count on the device, and the callable that runs one."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache, partial
from types import ModuleType

import torch

from ... import language
from ...epilogue.emit import IMPORTS, emit_epilogue
from ...epilogue.spec import Spec
from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.source import load_generated
from ...runtime.template import Policy, Scratch
from ...runtime.views import View
from ..hopper import BAND_ROWS, processors, reusable_cache_bytes
from . import limits, trial
from .cost_model import Choice, ranked
from .plan import configure, fused_plan
from .problem import Problem
from .source import kernel_name
from .template import GemmTemplate, tuned_plan

_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {limits.__name__} import finish_limited_slices, limited_gemm


{epilogue}

@gluon.jit
def {name}(arguments, CONFIG: gl.constexpr):
    bl.prefetch_descriptors(arguments)
    limited_gemm(arguments, bl.tile_prefetcher(arguments.inputs.descriptors), {axis!r}, CONFIG, epilogue)


@gluon.jit
def {name}_slices(partials, inputs, outputs, schedule, CONFIG: gl.constexpr):
    finish_limited_slices(partials, inputs, outputs, schedule, CONFIG, epilogue)


main_kernel, slices_kernel = {name}, {name}_slices
"""


@dataclass(frozen=True)
class LimitedTemplate(GemmTemplate):
    axis: str = "m"
    splits_k: bool = True

    @cached_property
    def key(self) -> object:
        return super().key, self.axis, self.splits_k

    def alternatives(self) -> list[Choice]:
        """No cuBLAS, which cannot read the count. But ping-pong tiles drift apart, and where a wide head's hidden
        states take over half of L2, they can be much slower than the cost model thinks.
        """
        if self.axis != "k" or self.problem.b[0].span_bytes <= 2 * reusable_cache_bytes(self.device):
            return []
        cooperative = [choice for _, choice in self._ranked if choice.tiling and not choice.tiling.pingpong][:1]
        return [choice for choice in cooperative if choice not in self.candidates()]

    def plan(self, choice: Choice) -> Plan:
        assert choice.tiling is not None
        problem, config = self.problem, configure(self.problem, choice.tiling)
        assert config is not None, "only tilings that fit are offered"
        whole = fused_plan(problem, config)
        (gemm,), module = whole.launches, _module_of(problem.spec.generic(), "sliced" if choice.sliced else self.axis)
        if self.axis == "k":
            return replace(whole, launches=(replace(gemm, kernel=module.main_kernel),))
        # The number of tiles is unknown, so the grid fills the GPU.
        blocks, tiling = processors(self.device), choice.tiling
        gemm = replace(gemm, kernel=module.main_kernel, grid=(blocks, 1, 1), cluster=1)
        if not choice.sliced:
            return replace(whole, launches=(gemm,))
        sums = limits.SLICED_WAVES * blocks * tiling.rows * tiling.columns
        partials = Pointer(View.dense(len(problem.views) + len(whole.stages), torch.float32, (sums,)), True)
        arguments = gemm.arguments[0]._replace(partials=partials)
        sides = (tuple(each.by_pointer() for each in side) for side in (problem.inputs, problem.outputs))
        grid = blocks, tiling.rows // config.strip[0], 1
        finish = Launch(module.slices_kernel, grid, (partials, *sides, arguments.schedule), config)
        return Plan((replace(gemm, arguments=(arguments,)), finish), whole.stages, 4 * sums)

    def scratch(self) -> Scratch:
        scratch = super().scratch()
        self._count_all(scratch.tensors)
        return scratch

    def agrees(self, choice: Choice) -> bool:
        tensors = trial.random_tensors([self.problem], exact=True)
        self._count_all(tensors)
        self.plan(choice).run(new_route(), tensors)
        return trial.is_right(self.problem, tensors)

    def _count_all(self, tensors: Tensors) -> None:
        tensors[self.problem.spec.first_input].fill_(self.problem.sizes[self.axis])

    @cached_property
    def _ranked(self) -> list[tuple[float, Choice]]:
        """Any number of tiles may be left for the last wave, so a long K is always ready to be cut."""
        problem = self.problem
        estimates = ranked(problem, dynamic=False)
        if self.axis == "k":  # a deeper step would read beyond the last band
            estimates = [each for each in estimates if each[1].tiling and each[1].tiling.depth == BAND_ROWS]
        least_depth = (
            2 * limits.LEAST_SLICE_STEPS * max(choice.tiling.depth for _, choice in estimates if choice.tiling)
        )
        can_slice = self.splits_k and self.axis == "m" and problem.spec.is_elementwise
        slices = can_slice and problem.sizes["k"] >= least_depth
        fitting = (each for each in estimates if each[1].tiling and not (slices and each[1].tiling.panels > 1))
        return [(cycles, Choice(choice.tiling, slices)) for cycles, choice in fitting]


@cache
def _module_of(spec: Spec, axis: str) -> ModuleType:
    parts = {"imports": IMPORTS, "language": language, "limits": limits, "epilogue": emit_epilogue(spec)}
    return load_generated(_TEMPLATE.format(name=kernel_name(spec), axis=axis, **parts))


@lru_cache(maxsize=1024)
def limited_kernel(spec: Spec, axis: str, policy: Policy, splits_k: bool = True) -> Dispatcher:
    """The spec's first input is the int32 count along `axis`, which is m or k."""
    template = partial(LimitedTemplate, policy=policy, axis=axis, splits_k=splits_k)
    return Dispatcher(lambda views, device: tuned_plan(template(Problem(spec, views, device))))
