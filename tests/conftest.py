import logging

import pytest
import torch

from torch_bufops.kernels.hopper import is_hopper

pytest.register_assert_rewrite("support")
from support.graphs import default_decisions  # noqa: E402

# pytest listens to each logger that does not propagate, and torch then prints every graph for tlparse, which is slow.
logging.getLogger("torch.__trace").propagate = True
HAS_HOPPER = torch.cuda.is_available() and is_hopper(torch.device("cuda", 0))


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    for name in ("SIMULATE", "FORCE", "STRICT", "DISCARD_LOGITS", "PRECISION"):
        monkeypatch.delenv(f"BUFOPS_{name}", raising=False)
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch, clean_slate):
    """Runs a test in the simulator, and on the GPU if there is one, with our kernels forced."""
    monkeypatch.setenv("BUFOPS_SIMULATE" if request.param == "cpu" else "BUFOPS_FORCE", "1")
    return request.param


@pytest.fixture
def unforced(clean_slate):
    """The backend decides for CPU tensors as it does by default on a GPU, and its kernels run in the simulator."""
    with default_decisions():
        yield


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
