"""Positions in a kernel's Python source."""

import linecache
import re
from dataclasses import dataclass
from pathlib import Path

import triton

# A fault inside one of these is the caller's mistake.
_LIBRARIES = (Path(triton.__file__).parent, Path(__file__).parents[1] / "language")


@dataclass(frozen=True)
class Frame:
    """One line of source."""

    file: str
    line: int

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def function(self) -> str | None:
        """The IR keeps no names of inlined functions, so this is read from the source."""
        for text in reversed(linecache.getlines(self.file)[: self.line]):
            if definition := re.match(r"\s*def (\w+)", text):
                return definition[1]
        return None


Stack = tuple[Frame, ...]  # the kernel first, the innermost call last


def authors_frame(stack: Stack) -> Frame | None:
    """The innermost frame that is not library code."""
    for frame in reversed(stack):
        if not any(Path(frame.file).is_relative_to(library) for library in _LIBRARIES):
            return frame
    return stack[-1] if stack else None


def format_stack(stack: Stack) -> str:
    lines = []
    for frame in stack:
        lines.append(f'  File "{frame.file}", line {frame.line}' + (f", in {frame.function}" if frame.function else ""))
        if frame.code:
            lines.append(f"    {frame.code}")
    return "\n".join(lines)
