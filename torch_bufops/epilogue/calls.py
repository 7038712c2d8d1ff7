"""Elementwise ATen calls as eager makes them, ahead of Inductor's decompositions, in the epilogue IR."""

from typing import Any

import torch

from .aten import Term, is_known, translate
from .builder import Builder, Unsupported, Value

COPIES = ("clone", "alias", "lift_fresh", "lift_fresh_copy")
_KEYWORDS = ("rounding_mode", "value", "dtype", "layout", "device", "pin_memory")


def translate_call(build: Builder, name: str, arguments: dict[str, Any], dtype: torch.dtype) -> Value:
    """`arguments` are Terms and numbers, by their names in the schema. Raises Unsupported for an unknown call."""

    def call(name: str, *operands: Any, **keywords: Any) -> Value:
        packet: Any = getattr(torch.ops.prims if name == "convert_element_type" else torch.ops.aten, name, None)
        if not packet or not is_known(target := getattr(packet, packet.overloads()[0])):
            raise Unsupported(f"`{name}` is not an elementwise operation")
        return translate(build, target, operands, keywords, dtype, explicit=False)

    x = arguments.get("self")
    match name:
        case _ if name in (*COPIES, "detach"):
            return arguments["self"].value
        case "_to_copy":
            return call("convert_element_type", x, dtype)
        case "masked_fill":
            return call("where", arguments["mask"], arguments["value"], x)
        case "rsub":
            return call("sub", arguments["other"], x, arguments["alpha"])
        case "sgn":
            return call("sign", x)
        case "zeros" | "zeros_like" | "full":
            return call("scalar_tensor", arguments.get("fill_value", 0))
        case "relu" | "clamp" | "clamp_min" | "clamp_max" if dtype.is_floating_point and isinstance(x, Term):
            bounds = [0, None] if name == "relu" else [arguments.get("min"), arguments.get("max")]
            if not any(isinstance(each, Term) for each in bounds):
                return _clamped(build, build.cast(x.value, torch.float32), bounds, "le" if name == "relu" else "lt")
    keywords = {key: each for key, each in arguments.items() if key in _KEYWORDS}
    return call(name, *(each for key, each in arguments.items() if key not in keywords), **keywords)


def _clamped(build: Builder, value: Value, bounds: list[Any], below: str) -> Value:
    """As choices, whose derivative at a bound is eager's. That of `maximum` is a half."""
    for beyond, bound in zip((below, "gt"), bounds, strict=True):
        value = value if bound is None else build("where", build(beyond, value, bound), bound, value)
    return value
