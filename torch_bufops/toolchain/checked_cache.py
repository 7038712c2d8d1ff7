"""Triton's cache of compiled kernels, with checksums. Triton's own loads whatever the files hold."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from triton.runtime.cache import FileCacheManager

_NEVER_READ = (".source", ".llir")  # and four fifths of the bytes that a warm start would load


class CheckedCache(FileCacheManager):
    """A damaged kernel counts as missing, so Triton compiles it again. No path is stored, so the folder may move."""

    def put_group(self, filename: str, group: Mapping[str, str]) -> str:
        needed = {name: path for name, path in group.items() if not name.endswith(_NEVER_READ)}
        return self.put(" ".join((self._checksum(needed), *needed)), f"{filename}.sum")

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            checksum, *names = Path(self.cache_dir, f"{filename}.sum").read_text().split()
            group = {name: str(Path(self.cache_dir, name)) for name in names}
            return group if checksum == self._checksum(group) else None
        except (OSError, ValueError):
            return None

    def _checksum(self, group: Mapping[str, str]) -> str:
        digests = {name: hashlib.sha256(Path(path).read_bytes()).digest() for name, path in group.items()}
        return hashlib.sha256(repr((self.key, digests)).encode()).hexdigest()
