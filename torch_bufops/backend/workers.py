"""Compile kernels in Inductor's worker processes. Triton's front end is Python, and threads would queue for it."""

import logging
from collections.abc import Iterable
from functools import cache
from typing import Any

from ..runtime.launch import Launch, compile_all, compile_into_cache
from ..toolchain import inductor
from ..toolchain.checked_cache import kernel_cache
from ..toolchain.frontend import reference_to

log = logging.getLogger(__name__)

_seen: set[Any] = set()


def compile_in_workers(launches: Iterable[Launch]) -> None:
    """Returns at once if the workers are up, so that the first kernels are tuned while later ones compile.

    Workers only fill the cache, whose locks make each kernel compile once. This process compiles what it needs and no
    worker has begun, and so raises the errors.
    """
    new = {launch.specialization: launch for launch in launches if launch.specialization not in _seen}
    _seen.update(new)
    missing = [launch for launch in new.values() if not launch.is_cached]
    if not missing:
        return
    pool, are_up = inductor.worker_pool(), inductor.workers_are_up()
    log.info("compiling %d kernels in %s", len(missing), "Inductor's workers" if are_up else "this process")
    if pool:
        for launch in missing if are_up else reversed(missing):  # late workers start from the other end
            kernel, *rest = launch.specialization
            pool.submit(compile_into_cache, kernel_cache(), reference_to(kernel), *rest)
        _import_in_workers(pool)
    if not are_up:
        compile_all(missing)


@cache
def _import_in_workers(pool: Any) -> None:
    """Unpickling a function of ours imports the package, which takes a worker about as long as a small kernel."""
    for _ in range(inductor.worker_count()):
        pool.submit(kernel_cache)
