"""Where our kernels compile, and where they are kept."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import triton
from support import kernels
from support.kernels import check_fused
from torch._inductor.compile_worker.subproc_pool import SubprocPool

from torch_bufops.backend import workers
from torch_bufops.backend.inductor import every_pass_runs
from torch_bufops.toolchain.settings import kernel_cache, own_settings


def test_workers_leave_this_process_nothing_to_compile(device, monkeypatch, tmp_path):
    def two_layers(x, w):
        gate, value = (x @ w).tanh() * 1.625, (x @ w.T).relu()
        return gate, value, (gate.cumsum(0) @ w) * 1.625

    pool, listener = SubprocPool(1), mock.Mock()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "ready_workers", lambda: pool)
    monkeypatch.setattr(triton.knobs.compilation, "listener", listener)
    with every_pass_runs():
        names = check_fused(two_layers, (kernels.random(70, 32, device=device), kernels.random(32, 32, device=device)))
    pool.shutdown()
    compiled_here = [call.kwargs["metadata"]["name"] for call in listener.mock_calls if not call.kwargs["cache_hit"]]
    assert any("_and_" in name for name in names) and len(names) > 1 and set(names).isdisjoint(compiled_here)
    assert all(any(tmp_path.glob(f"*/{name}.cubin")) for name in names)


def test_the_kernel_cache_stays_put_when_inductor_names_its_own(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    before = kernel_cache()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton" / "3"))
    assert kernel_cache() == before and before.is_relative_to(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "users"))
    assert kernel_cache() == tmp_path / "users"


def test_our_settings_end_with_their_last_user_and_leave_the_environment_alone(monkeypatch, tmp_path):
    def settings():
        return triton.knobs.cache.dir, triton.knobs.compilation.disable_line_info

    def inside(_):
        with own_settings(tmp_path):
            return settings()

    monkeypatch.delenv("TRITON_DISABLE_LINE_INFO", raising=False)
    before = settings()
    with mock.patch("os.putenv", side_effect=AssertionError), ThreadPoolExecutor(4) as pool:
        assert set(pool.map(inside, range(200))) == {(str(tmp_path), True)}
    assert settings() == before
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "0")
    assert inside(0) == (str(tmp_path), False)
