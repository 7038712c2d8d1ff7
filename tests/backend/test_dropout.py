"""Dropout keeps Inductor's mask for the same seed."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.kernels import kernels_run


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def two_layers(x, w, stream):
    """Each result is zero just where its mask is. The first dropout makes the seeds of all."""
    first = stream + F.dropout(F.linear(F.dropout(x, 0.1), w).sigmoid() + 1, 0.1)
    return first, F.dropout(F.linear(first, w.T).sigmoid() + 1, 0.5)


def test_results_and_gradients_are_inductors(random):
    args, runs = (random(2, 350, 32, grad=True), random(208, 32, grad=True), random(2, 350, 208) * 0), []
    for backend in ("inductor", "bufops"):
        compiled = judge.compile_fresh(two_layers, backend)
        torch.manual_seed(1)
        with kernels_run(args[0].device) as names:
            runs.append(judge.execute(compiled, args).results)
    assert all("dropout" in name for name in names[:2]) and len(names) > 2
    torch.testing.assert_close(*(run["output 0"] for run in runs), rtol=2**-6, atol=0)
    for label, theirs in runs[0].items():
        ours = runs[1][label]
        assert not label.startswith("output") or (torch.equal(ours == 0, theirs == 0) and (theirs == 0).any()), label
        assert (ours - theirs).float().norm() <= 2**-6 * theirs.float().norm(), label
