"""Lets a test name a kernel's source line by a comment on it."""

from pathlib import Path


def marked_line(file, mark):
    lines = Path(file).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith(f"# <- {mark}")]
    return number
