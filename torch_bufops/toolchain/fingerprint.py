"""Digests of our own sources, for every cache that holds something derived from them."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


@cache
def fingerprint(*layers: str) -> str:
    """Covers the named subpackages, or the whole package if none is named."""
    digest = hashlib.sha256()
    for folder in [PACKAGE / layer for layer in layers] or [PACKAGE]:
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
