import pytest
from ranks import Ranks


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    """Two ranks over gloo in the simulator; and one over NCCL, if there is a GPU."""
    group = Ranks(request.param, 2 if request.param == "cpu" else 1, tmp_path_factory.mktemp("ranks"))
    yield group
    group.stop()
