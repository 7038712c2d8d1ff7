"""Wherever the language takes a tuple of buffers or values, a single one may stand without the tuple."""

from typing import Any

from triton.experimental.gluon import language as gl


def several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, (tuple, gl.tuple)) else (given,)


def like(given: Any, results: tuple[Any, ...]) -> Any:
    """`results` in the form in which the caller passed `given`."""
    return results if isinstance(given, (tuple, gl.tuple)) else results[0]
