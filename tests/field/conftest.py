import contextlib

import pytest
from field_support import Field
from support.graphs import default_decisions


@pytest.fixture(params=["forced", "default"])
def field(request, device, monkeypatch):
    """Runs a case with our kernels forced, and with the decisions that a user gets."""
    forced = request.param == "forced"
    if not forced:
        monkeypatch.delenv("BUFOPS_FORCE", raising=False)
    with default_decisions() if device == "cpu" and not forced else contextlib.nullcontext():
        yield Field(device, forced)
