"""The package as users get it: installed elsewhere, and building its C++ on first import."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torch_bufops.runtime import cache, native

ROOT = Path(__file__).parents[2]
SLOW_COMPILER = """#!/bin/sh
for out; do :; done
echo >> "$0.calls"
printf half > "$out"
sleep 0.2
[ -z "$DIE" ] || kill -9 $$
printf whole > "$out"
"""
PROGRAM = """
import importlib.metadata, torch, torch_bufops
(entry,) = importlib.metadata.Distribution.at(next(__import__("pathlib").Path().glob("*.dist-info"))).entry_points
assert entry.name == "bufops" and callable(entry.load())
assert torch.ops.bufops.gemm(torch.ones(2, 3), torch.ones(3, 4)).sum() == 24
print(torch_bufops.__file__, *torch_bufops.runtime.native.SOURCES)
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("route", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installs_and_runs_outside_the_checkout(tmp_path, route):
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip")
    offline = ("--no-deps", "--no-build-isolation", "--no-index")
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    if route == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, source)
        (package,) = tmp_path.glob("*-py3-none-any.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *command.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    paths = run(sys.executable, "-c", PROGRAM, cwd=site).split()
    assert len(paths) > 2 and all(path.startswith(str(site)) for path in paths)


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    """Counts its calls, and takes its time over writing each output."""
    script = tmp_path / "cxx"
    script.write_text(SLOW_COMPILER)
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path / "cache"))
    return script.with_suffix(".calls")


def test_eight_builders_at_once_build_once(fake_compiler):
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: native.build().read_bytes()[:5], range(8))) == {b"whole"}
    assert len(fake_compiler.read_text()) == len(native.SOURCES) + 1


def test_a_killed_build_leaves_no_library(fake_compiler, monkeypatch):
    monkeypatch.setenv("DIE", "1")
    with pytest.raises(RuntimeError, match="could not build"):
        native.build()
    assert not native.library_path().exists()
    monkeypatch.delenv("DIE")
    assert native.build().read_bytes().startswith(b"whole")


def test_another_torch_gets_another_library(monkeypatch):
    ours = native.library_path()
    monkeypatch.setattr("torch.__version__", "9.9.9")
    assert native.library_path() != ours


@pytest.mark.parametrize("damage", [lambda code: code[:-9], lambda code: b"W" + code[1:], lambda code: b""])
def test_a_damaged_library_is_built_again(fake_compiler, damage):
    path = native.build()
    intact = path.read_bytes()
    path.write_bytes(damage(intact))
    assert native.build().read_bytes() == intact


def test_a_library_of_another_torch_is_refused_under_our_name(fake_compiler, monkeypatch):
    foreign = native.build().read_bytes()
    monkeypatch.setattr("torch.__version__", "9.9.9")
    native.library_path().write_bytes(foreign)
    assert native.build().read_bytes() != foreign


def test_a_cache_that_has_the_library_is_only_read(fake_compiler):
    path = native.build()
    path.with_suffix(".lock").unlink(missing_ok=True)
    before = path.parent.stat().st_mtime_ns, fake_compiler.read_text()
    assert native.build() == path
    assert (path.parent.stat().st_mtime_ns, fake_compiler.read_text()) == before


def test_a_cache_that_cannot_be_written(fake_compiler, monkeypatch, caplog):
    monkeypatch.setenv("BUFOPS_CACHE_DIR", os.environ["CXX"])  # a file, since root may write in any folder
    with pytest.raises(RuntimeError, match="BUFOPS_CACHE_DIR can name another folder"):
        native.build()
    cache.write_entry("key", [128, True])
    assert cache.read_entry("key") is None and "cannot save tuning results" in caplog.text


def test_missing_compiler_says_what_to_install(fake_compiler, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"Install g\+\+"):
        native.build()


def test_damaged_tuning_entries_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    cache.write_entry("key", [128, True])
    assert cache.read_entry("key") == [128, True]
    (entry,) = (tmp_path / "tuning").iterdir()
    for damaged in (entry.read_bytes().replace(b"[128", b"[256"), entry.read_bytes()[:-3], b"", b"\xff\n"):
        entry.write_bytes(damaged)
        assert cache.read_entry("key") is None


def test_a_tuning_entry_serves_only_its_own_key(tmp_path, monkeypatch):
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    cache.write_entry("theirs", [128, True])
    (tmp_path / "tuning" / "theirs").rename(tmp_path / "tuning" / "ours")
    assert cache.read_entry("ours") is None
