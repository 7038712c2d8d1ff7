"""Compile kernels in Inductor's worker processes. Triton's front end is Python, and threads would queue for it."""

import logging
from collections.abc import Iterable
from concurrent.futures import wait
from typing import Any

from ..runtime.launch import Launch, compile_all, compile_into_cache
from ..runtime.progress import progress
from ..toolchain.checked_cache import kernel_cache
from ..toolchain.frontend import reference_to
from ..toolchain.inductor import ready_workers

log = logging.getLogger(__name__)

_seen: set[Any] = set()


def compile_in_workers(launches: Iterable[Launch]) -> None:
    """They only fill Triton's cache. Whatever they leave undone is compiled here, and so raises its errors here."""
    new = {launch.variant: launch for launch in launches if launch.variant not in _seen}
    _seen.update(new)
    pool = ready_workers() if len(new) > 1 else None
    if new:
        log.info("compiling %d kernels in %s", len(new), "Inductor's workers" if pool else "this process")
    if pool:
        jobs = [pool.submit(compile_into_cache, kernel_cache(), reference_to(kernel), *rest) for kernel, *rest in new]
        for number, job in enumerate(jobs, 1):
            with progress(f"compiling kernel {number} of {len(jobs)}"):
                wait([job])
    compile_all(new.values())
