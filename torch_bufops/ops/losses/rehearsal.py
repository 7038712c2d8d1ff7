"""Find the kernels that a call of `_token_losses` will launch, by running its steps on tensors without data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...epilogue.rows import RowProgram
from ...epilogue.spec import Spec
from ...kernels.gemm.limited_template import LimitedTemplate
from ...kernels.gemm.problem import Problem
from ...kernels.rows.template import TIMED_ROWS, RowTemplate
from ...runtime.template import Template
from ...runtime.views import View
from .steps import Kernels
from .token_losses import run_on


@dataclass(frozen=True)
class _Listing(Kernels):
    device: torch.device
    templates: list[Template[Any]]

    def rows(self, program: RowProgram) -> Callable[..., None]:
        return self._noting(lambda views: RowTemplate(program, views, self.device, self.policy).with_rows(TIMED_ROWS))

    def matmul(self, spec: Spec, axis: str) -> Callable[..., None]:
        template = partial(LimitedTemplate, policy=self.policy, axis=axis, splits_k=self.splits_k)
        return self._noting(lambda views: template(Problem(spec, views, self.device)))

    def _noting(self, template_for: Callable[[tuple[View, ...]], Template[Any]]) -> Callable[..., None]:
        return lambda *tensors: self.templates.append(
            template_for(tuple(View.of(*each) for each in enumerate(tensors)))
        )


def templates_of(device: torch.device, call: Callable[[Callable[..., Any]], object]) -> list[Template[Any]]:
    """`call` is handed a stand-in for the operator, and calls that with meta tensors."""
    listing = _Listing(Kernels.usual().policy, device, [])
    call(partial(run_on, listing))
    return list({repr((type(each), each.policy, each.key)): each for each in listing.templates}.values())
