"""Tell the user, now and then, that a long first step is our work and no hang."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)

INTERVAL_SECONDS = 20

_lock = threading.Lock()
_seconds = _counted_until = 0.0


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """Work that is nested, or runs side by side, counts once."""
    global _seconds, _counted_until
    start = time.monotonic()
    yield
    with _lock:
        before, now = _seconds, time.monotonic()
        _seconds, _counted_until = before + now - max(start, _counted_until), now
        if _seconds // INTERVAL_SECONDS > before // INTERVAL_SECONDS:
            log.warning("bufops: %d s spent on new kernels, which will be cached; last: %s", _seconds, activity)
