"""Triton's cache of compiled kernels, with checksums and locks. Triton's own loads whatever the files hold."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from triton.runtime.cache import FileCacheManager

from .torch_private import inductor_cache

_NEVER_READ = (".source", ".glir", ".llir")  # and four fifths of a kernel's bytes


def kernel_cache() -> Path:
    """Inductor sets an unset TRITON_CACHE_DIR midway, so Triton's choice would differ between cold and warm starts."""
    inductors = inductor_cache() / "triton"
    chosen = Path(os.environ.get("TRITON_CACHE_DIR") or inductors)
    return inductors / "bufops" if chosen.is_relative_to(inductors) else chosen


class NotCached(LookupError):
    """Raised for a missing kernel that is not to be built."""


class CacheUse(NamedTuple):
    folder: Path
    builds: bool = True  # a missing kernel


class CheckedCache(FileCacheManager):
    """A damaged kernel counts as missing, so Triton compiles it again. No path is stored, so the folder may move.

    A miss takes the kernel's lock until `locks` closes. Other threads and processes then wait for that one build.
    """

    def __init__(self, use: CacheUse, key: str, locks: ExitStack) -> None:
        self.key, self.locks, self.builds = key, locks, use.builds
        self.cache_dir, self.lock_path = use.folder / key, use.folder / key / "lock"

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        return "" if filename.endswith(_NEVER_READ) else super().put(data, filename, binary)

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        """Triton goes on to read every file of `group`, so those that were not written leave it."""
        for name in [name for name, path in group.items() if not path]:
            del group[name]
        return self.put(" ".join((self._checksum(group), *group)), f"{filename}.sum")

    def get_group(self, filename: str) -> dict[str, str] | None:
        if group := self._intact_group(filename):
            return group
        if not self.builds:
            raise NotCached(filename)
        self.cache_dir.mkdir(parents=True, exist_ok=True)
        self.locks.enter_context(FileLock(self.lock_path))
        return self._intact_group(filename)

    def _intact_group(self, filename: str) -> dict[str, str] | None:
        try:
            checksum, *names = (self.cache_dir / f"{filename}.sum").read_text().split()
            group = {name: str(self.cache_dir / name) for name in names}
            return group if checksum == self._checksum(group) else None
        except (OSError, ValueError):
            return None

    def _checksum(self, group: Mapping[str, str]) -> str:
        digests = {name: hashlib.sha256(Path(path).read_bytes()).digest() for name, path in group.items()}
        return hashlib.sha256(repr((self.key, digests)).encode()).hexdigest()
