"""The on-disk cache. Everything in it can be deleted at any time."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ..toolchain.torch_private import inductor_cache, real_tensors
from .progress import progress

log = logging.getLogger(__name__)

_entries: dict[str, Any] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("BUFOPS_CACHE_DIR") or inductor_cache() / "bufops")


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def measured(key: str, device: torch.device, measure: Callable[[], Any], subject: str) -> Any:
    """The cached result of `measure`, or a new one, or None if the GPU cannot run a trial now."""
    if recall(key) is None:
        on_gpu = device.type == "cuda"
        with torch.cuda.device(device if on_gpu else -1):
            if on_gpu and torch.cuda.is_current_stream_capturing():
                return None
            log.info("tuning %s", subject)
            try:
                with real_tensors(device), progress(f"tuning {subject}"):
                    remember(key, measure())
            except torch.OutOfMemoryError:
                log.warning("no memory to tune %s; a rule decides", subject)
    return _entries[key]


def remember(key: str, value: Any) -> None:
    _entries[key] = value
    write_entry(key, value)


def recall(key: str) -> Any:
    if _entries.get(key) is None:
        _entries[key] = read_entry(key)
    return _entries[key]


def read_entry(key: str) -> Any:
    """What was stored under `key`, or None if it is missing or damaged."""
    try:
        checksum, text = _entry(key).read_text().split("\n", 1)
    except (OSError, ValueError):
        return None
    return json.loads(text) if checksum == digest(key, text) else None


def write_entry(key: str, value: Any) -> None:
    path, text = _entry(key), json.dumps(value)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_text(f"{digest(key, text)}\n{text}")
        draft.replace(path)  # readers never see half a file
    except OSError as error:
        log.warning("cannot save tuning results, so the next process will tune again: %s", error)


def _entry(key: str) -> Path:
    return cache_folder() / "tuning" / key
