"""A tensor that has a shape and no contents."""

from typing import Any

import torch

aten = torch.ops.aten


class Placeholder(torch.Tensor):
    """Reading it raises `complaint`. It can be detached and cast, as trainers do to all of a model's outputs."""

    complaint: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @torch.compiler.disable  # a compiled caller would try to trace it
    def __new__(cls, like: torch.Tensor, dtype: Any = None, device: Any = None) -> Any:
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=dtype or like.dtype, device=device or like.device
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op not in (aten.detach.default, aten.alias.default, aten._to_copy.default):
            raise RuntimeError(f"{op}: {cls.complaint}")
        return cls(args[0], *map((kwargs or {}).get, ("dtype", "device")))

    def tolist(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError(self.complaint)

    numpy = __array__ = __reduce_ex__ = tolist

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"
