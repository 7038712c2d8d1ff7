"""Where our kernels compile, and where they are kept."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from support import judge, kernels
from support.kernels import check_fused, kernels_run
from torch._inductor.compile_worker.subproc_pool import SubprocPool

from torch_bufops.backend import workers
from torch_bufops.runtime import launch, progress
from torch_bufops.toolchain import inductor
from torch_bufops.toolchain.checked_cache import CacheUse, CheckedCache, kernel_cache


@pytest.mark.parametrize("are_up", [True, False], ids=["up", "starting"])
def test_each_kernel_compiles_once_here_or_in_a_worker(device, monkeypatch, tmp_path, are_up):
    factor = 1.625 if are_up else 2.625

    def two_layers(x, w):
        gate, value = (x @ w).tanh() + factor, (x @ w.T).relu()
        return gate, value, ((gate.cumsum(0) @ w) + factor).abs()

    def submit(*call):
        """Workers that are up win each kernel; the others come too late."""
        jobs.append(pool.submit(*call).result() if are_up else call)

    pool, listener, jobs = SubprocPool(1), mock.Mock(), []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "_seen", set())
    monkeypatch.setattr(inductor, "worker_pool", lambda: mock.Mock(submit=submit))
    monkeypatch.setattr(inductor, "workers_are_up", lambda: are_up)
    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    launch._compile.cache_clear()
    with inductor.every_pass_runs():
        names = check_fused(two_layers, (kernels.random(70, 32, device=device), kernels.random(32, 32, device=device)))
    compiled_here = {each.kwargs["metadata"]["name"] for each in listener.mock_calls if not each.kwargs["cache_hit"]}
    assert any("_and_" in name for name in names) and len(names) > 1
    assert compiled_here.isdisjoint(names) if are_up else compiled_here >= set(names)
    written = {path: path.stat().st_mtime_ns for name in names for path in tmp_path.glob(f"*/{name}.cubin")}
    assert len(written) >= len(names) and jobs
    for call in jobs * (not are_up):
        pool.submit(*call).result()
    pool.shutdown()
    assert written == {path: path.stat().st_mtime_ns for path in written}


@pytest.fixture
def start_anew(monkeypatch, tmp_path):
    """Runs a kernel as a new process would. Returns whether it had to be compiled."""
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    a, b = kernels.random(40, 32), kernels.random(32, 48)

    def start():
        launch._compile.cache_clear()
        with mock.patch.object(triton.knobs.compilation, "listener") as listener, kernels_run("cpu") as names:
            judge.verdict("gemm", torch.ops.bufops.gemm(a, b), torch.mm, (a, b))
        assert names == ["bufops_gemm"]
        return not listener.call_args.kwargs["cache_hit"]

    return start


def with_a_flipped_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_damaged_kernel_is_compiled_again(start_anew, tmp_path):
    assert start_anew()
    damages = {
        "cubin": with_a_flipped_bit,
        "json": lambda path: path.write_text(path.read_text()[:-9]),
        "ptx": Path.unlink,
        "sum": lambda path: path.write_bytes(b"\xff"),
    }
    for suffix, damage in damages.items():
        damage(*tmp_path.glob(f"cache/*/*.{suffix}"))
        assert start_anew() and not start_anew(), suffix


def test_a_kernel_cache_may_move_but_a_kernel_serves_only_its_own_key(start_anew, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
    assert start_anew()
    monkeypatch.setenv("TRITON_CACHE_DIR", str((tmp_path / "cache").rename(tmp_path / "moved")))
    assert not start_anew()
    (folder,) = (tmp_path / "moved").iterdir()
    shutil.copytree(folder, folder.with_name("OTHER"))
    with ExitStack() as locks:
        assert CheckedCache(CacheUse(folder.parent), folder.name, locks).get_group("bufops_gemm.json")
        assert not CheckedCache(CacheUse(folder.parent), "OTHER", locks).get_group("bufops_gemm.json")


def test_long_work_shows_progress_and_short_work_is_quiet(start_anew, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_seconds", 0.0)
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0.01)
    start_anew()
    assert re.search(r"WARNING .* s spent on new kernels.*: compiling bufops_gemm", caplog.text)
    caplog.clear()
    clock = mock.Mock(**{"monotonic.side_effect": [100, 100, 112, 115, 500, 506]})
    with mock.patch.multiple(progress, time=clock, INTERVAL_SECONDS=20, _seconds=0.0, _counted_until=0.0):
        with progress.progress("outer"), progress.progress("inner"):
            pass
        assert not caplog.messages
        with progress.progress("later"):
            pass
    assert caplog.messages == ["bufops: 21 s spent on new kernels, which will be cached; last: later"]


def test_the_kernel_cache_stays_put_when_inductor_names_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    before = kernel_cache()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton" / "3"))
    assert kernel_cache() == before and before.is_relative_to(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "users"))
    assert kernel_cache() == tmp_path / "users"
