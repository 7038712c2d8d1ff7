"""Load the Python source that a template generates."""

import logging
from types import ModuleType

from ..toolchain.frontend import load_source
from ..toolchain.torch_private import publish

log = logging.getLogger(__name__)


def load_generated(text: str) -> ModuleType:
    log.debug("generated:\n%s", text)
    publish("bufops_kernel", lambda: text)
    return load_source(text)
