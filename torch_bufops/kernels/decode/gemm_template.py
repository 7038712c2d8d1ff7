"""The template of one launch of matmuls for few rows, and the callable that a compiled graph holds for it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from ...epilogue.text import to_text
from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.launch import new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Baseline, Policy, Scratch, Template
from ...runtime.views import View
from ..gemm import call, trial
from ..gemm.call import specs_in
from ..gemm.problem import tensor_ranges
from .gemm_choices import Choices
from .gemm_plan import Streaming, few_row_plan, kernel_name
from .gemm_problem import Folded, Group, suits


@dataclass(frozen=True)
class FewRowTemplate(Template[Streaming]):
    group: Group
    policy: Policy
    unfused_bytes: tuple[int, ...] = ()  # that each epilogue would move as kernels of its own, if the caller has those

    @property
    def device(self) -> torch.device:
        return self.group.device

    @property
    def name(self) -> str:
        return kernel_name(self.group)

    @property
    def subject(self) -> str:
        return f"{self.name} at {[each.sizes for each in self.group.problems]}"

    @cached_property
    def key(self) -> object:
        """Left out are early loads, so that a graph's first layer shares the others' choice; and the exact rows."""
        problems = [
            (to_text(each.spec.generic()), each.columns, each.depths, each.b[0].dtype) for each in self.group.problems
        ]
        configs = [self.plan(each).launches[0].config for each in self.candidates() or self.fallbacks()]
        return problems, self.group.folded.writes, self.candidates(), configs

    def candidates(self) -> list[Streaming]:
        return self._choices.candidates()

    def fallbacks(self) -> list[Streaming]:
        return self._choices.fallbacks()

    @cached_property
    def _choices(self) -> Choices:
        return Choices(self.group)

    def restore(self, fields: list[Any]) -> Streaming:
        return Streaming(*fields)

    def plan(self, choice: Streaming) -> Plan:
        return few_row_plan(self.group, choice)

    def scratch(self) -> Scratch:
        """Weights come from memory: a step of the smallest models still outgrows L2."""
        plain = trial.random_tensors(self.group.problems, exact=False)
        pairs = zip(self.group.problems, tensor_ranges(self.group.problems), strict=True)
        weights = [own.start + b.source for problem, own in pairs for b in problem.b]
        tensors = _with_folded(self.group, plain)
        for source in self.group.writes:  # a plan needs only its address, and its size would pass for traffic in L2
            tensors[source] = tensors[source].as_strided((1,), (1,))
        return Scratch(tensors, weights)

    def agrees(self, choice: Streaming) -> bool:
        """The reference rounds where the kernel does, since a gate would magnify any difference."""
        group, ranges = self.group, tensor_ranges(self.group.problems)
        plain = trial.random_tensors(group.problems, exact=True)
        tensors = _with_folded(group, plain)
        self.plan(choice).run(new_route(), tensors)
        _read_back_caches(group, tensors, plain)
        norm, vectors = group.folded.norm, [tensors[each.source] for each in group.vectors]
        for problem, own in zip(group.problems, ranges, strict=True):
            (a, *others), scales = plain[own], None
            if norm and norm.is_deferred(a.dtype):
                scales = (a.float().square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
                a = (a * (vectors[0].float() + norm.offset)).to(a.dtype) if vectors else a
            elif norm:
                a = norm.apply(a.float(), [each.float() for each in vectors]).to(a.dtype)
            if not trial.is_right(problem, [a, *others], scales):
                return False
        return True

    @property
    def baseline(self) -> Baseline | None:
        sizes = () if self.group.widens else self.unfused_bytes  # expanding the weights would move five times the bytes
        return (
            Baseline((sizes, self.group.rows), partial(trial.unfused_calls, self.group.problems, sizes))
            if sizes
            else None
        )


@lru_cache(maxsize=4096)
def kernel(text: str, folded: str, dynamic: str, timed: bool) -> Dispatcher:
    """Call the result with the tensors of a `Group`. `text` has its specs, and the last two are a Policy's."""

    def plan(views: tuple[View, ...], device: torch.device) -> Plan:
        group = Group(specs_in(text), Folded.parse(folded), views, device)
        if not all(map(suits, group.problems)):
            return Plan(afterwards=(partial(_run_many_rows, group, call.kernel(text, dynamic, False, timed)),))
        template = FewRowTemplate(group, Policy(timed=timed))
        try:
            return template.plan(tuning.choose(template))
        except tuning.TooLarge:  # for strides that compilation did not foresee, spilling is better than failing
            if not template.agrees(spilling := template.fallbacks()[-1]):
                raise
            return template.plan(spilling)

    return Dispatcher(plan)


def _run_many_rows(group: Group, dense: Dispatcher, tensors: Tensors) -> None:
    """For a dynamic number of rows that has outgrown the kernel. Such a launch has no cache writes."""
    ranges = tensor_ranges(group.problems)
    plain = list(tensors[: ranges[-1].stop])
    if norm := group.folded.norm:
        rows = norm.apply(plain[0], [tensors[each.source] for each in group.vectors])
        for own in ranges:
            plain[own.start] = rows
    for problem, own in zip(group.problems, ranges, strict=True):
        for source in (own.start + each.source for each in problem.b if not problem.spec.fp8):
            plain[source] = plain[source].to(problem.spec.dtype)
    dense(*plain)


def _with_folded(group: Group, plain: Tensors) -> list[torch.Tensor]:
    """The group's tensors, from those of its plain matmuls. Tokens go to the end of their cache."""
    tensors = [*plain, *(view.allocate(group.device) for view in group.views[len(plain) :])]
    generator = torch.Generator(group.device).manual_seed(0)
    for vector in group.vectors:
        vector.flat(tensors[vector.source]).random_(-2, 2, generator=generator).add_(0.5).mul_(0.125)
    for source, (write, positions) in group.writes.items():
        tensors[source] = group.views[source].allocate(group.device)
        first = tensors[source].shape[write.position_axis] - write.tokens
        tensors[positions.source].copy_(torch.arange(first, first + positions.shape[0]))
    return tensors


def _read_back_caches(group: Group, tensors: Tensors, plain: Tensors) -> None:
    """Copy what was written into each cache to the output in `plain` that it stands for."""
    for problem, own in zip(group.problems, tensor_ranges(group.problems), strict=True):
        for output in problem.outputs:
            if (source := own.start + output.view.source) in group.writes:
                write, _ = group.writes[source]
                written = tensors[source].narrow(write.position_axis, -write.tokens, write.tokens)
                axes = (*write.row_axes, *write.column_axes)
                output.view.tensor(plain[own]).copy_(
                    written.movedim(axes, tuple(range(len(axes)))).reshape(output.view.shape)
                )
