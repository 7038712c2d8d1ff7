"""The two kinds of step in a loss, on one chunk of tokens: a row program, and a matmul that ends at a count.

They run through our kernels, which skip the rows beyond the count, or through ATen, which takes all rows.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch

from ...epilogue.builder import Builder, Value
from ...epilogue.rows import RowProgram
from ...epilogue.spec import Spec
from ...kernels.gemm.limited_template import limited_kernel
from ...kernels.rows.reference import run_reference
from ...kernels.rows.template import row_kernel
from ...runtime.template import Policy
from ..products import policy

Tensor = torch.Tensor


@dataclass(frozen=True)
class Kernels:
    policy: Policy
    splits_k: bool = field(default=True, kw_only=True)  # which takes a workspace

    @staticmethod
    def usual() -> "Kernels":
        return Kernels(policy("mk"))  # the number of tokens varies with the batch

    def untimed(self) -> "Kernels":
        return replace(self, policy=replace(self.policy, timed=False))

    def rows(self, program: RowProgram) -> Callable[..., None]:
        return row_kernel(program, self.policy)

    def matmul(self, spec: Spec, axis: str) -> Callable[..., None]:
        return limited_kernel(spec, axis, self.policy, self.splits_k)


@dataclass(frozen=True)
class Steps:
    tokens: Tensor  # for each row
    count: Tensor  # of the rows that are needed, which come first
    kernels: Kernels | None  # None for ATen

    def unsplit(self) -> "Steps":
        return replace(self, kernels=self.kernels and replace(self.kernels, splits_k=False))

    def rows(self, program: RowProgram, tensors: Mapping[str, Tensor]) -> None:
        ports = [tensors[port.name] for port in program.ports]
        if self.kernels:
            self.kernels.rows(program)(self.tokens, self.count, *ports)
        else:
            run_reference(program, self.tokens, *ports)

    def matmul(self, spec: Spec, axis: str, a: Tensor, b: Tensor, *others: Tensor) -> None:
        assert self.kernels, "only kernels have epilogues"
        self.kernels.matmul(spec, axis)(a, b, self.count, *others)

    def multiply(self, name: str, a: Tensor, b: Tensor, result: Tensor, **vectors: Tensor | None) -> None:
        """`a @ b`, times the rows' `factors` or plus the columns' `bias`. The result may have spare columns."""
        given = {kind: each for kind, each in vectors.items() if each is not None}
        if self.kernels:
            spec = _product_spec(name, a.dtype, result.dtype, *((kind, each.dtype) for kind, each in given.items()))
            self.matmul(spec, "m", a, b, *given.values(), result)
        else:
            wide = torch.promote_types(a.dtype, result.dtype)
            result[:, : b.shape[1]] = torch.nn.functional.linear(a.to(wide), b.to(wide).T, *given.values())


class ChunkSum:
    """A sum over chunks of `slopes.T @ rows`, such as a weight's gradient.

    A bfloat16 sum keeps eight more bits in a tensor of bytes. That is a quarter less to hold and to move than float32,
    and needs no cast at the end.
    """

    def __init__(self, result: Tensor, chunks: int) -> None:
        self.result, self._chunks = result, chunks
        self._parts: list[Tensor] = []

    def add(self, steps: Steps, slopes: Tensor, rows: Tensor) -> None:
        adds, result = bool(self._parts), self.result
        if not adds:
            self._parts = [result]
            if self._chunks > 1 and result.dtype == torch.bfloat16 and steps.kernels:
                self._parts.append(torch.empty_like(result, dtype=torch.int8))
            elif self._chunks > 1 and result.dtype.itemsize < 4:
                self._parts = [torch.empty_like(result, dtype=torch.float32)]
        if steps.kernels:
            spec = _sum_spec(slopes.dtype, tuple(each.dtype for each in self._parts), adds)
            steps.matmul(spec, "k", slopes.T, rows, *self._parts * (1 + adds))
        else:
            wide = torch.promote_types(result.dtype, torch.float32)
            product = slopes.T.to(wide) @ rows.to(wide)
            self._parts[0].copy_(self._parts[0] + product if adds else product)

    @contextlib.contextmanager
    def vacated(self) -> Iterator[None]:
        """Before the first term, the result's memory can serve others."""
        storage, size = self.result.untyped_storage(), self.result.untyped_storage().nbytes()
        storage.resize_(0)
        yield
        storage.resize_(size)

    def finish(self) -> None:
        if not self._parts:
            self.result.zero_()
        elif self._parts[0] is not self.result:
            self.result.copy_(self._parts[0])


def _counted() -> Builder:
    build = Builder()
    build.input(torch.int32, "")
    return build


@lru_cache
def _product_spec(name: str, dtype: torch.dtype, result: torch.dtype, *vectors: tuple[str, torch.dtype]) -> Spec:
    build = _counted()
    product = build.accumulator()
    for kind, own in vectors:
        op, axis = ("add", "n") if kind == "bias" else ("mul", "m")
        product = build(op, product, build.input(own, axis))
    return build.finish(name, dtype, [(result, "mn", [product])])


@lru_cache
def _sum_spec(dtype: torch.dtype, parts: tuple[torch.dtype, ...], adds: bool) -> Spec:
    build = _counted()
    total, earlier = build.accumulator(), [build.input(each, "mn") for each in parts if adds]

    def bits(value: Value) -> Value:
        return build.bitcast(value, torch.int32)

    if len(earlier) == 2:
        lower = build("mul", build.cast(earlier[1], torch.int32), 256)
        earlier = [build.bitcast(build("add", bits(earlier[0]), lower), torch.float32)]
    total = build("add", total, earlier[0]) if adds else total
    rest = build("sub", bits(total), bits(build.rounded(total, parts[0])))
    byte = build("minimum", build("shift_right", build("add", rest, 128), 8), 127)
    outputs = [(kind, "mn", [value]) for kind, value in zip(parts, (total, byte), strict=False)]
    return build.finish("cross_entropy_mm_add" if adds else "cross_entropy_mm", dtype, outputs)
