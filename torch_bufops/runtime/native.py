"""Build csrc/ against the running torch, and load it. A library built for another torch loads, and is wrong."""

import hashlib
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from filelock import FileLock

from ..toolchain.compiler import CUDA_HEADERS
from ..toolchain.fingerprint import PACKAGE
from .cache import cache_folder, digest

# A wheel holds the sources inside the package, a checkout beside it.
_FOLDER = PACKAGE / "csrc" if (PACKAGE / "csrc").exists() else PACKAGE.parent / "csrc"
SOURCES = sorted(_FOLDER.glob("*.cpp"))
_TORCH = Path(torch.__file__).parent
_FLAGS = ("-O1", "-std=c++20", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
_SEAL_BYTES = hashlib.sha256().digest_size


def library_path() -> Path:
    torch_build = (torch.__version__, torch.version.git_version, torch.version.cuda)
    key = digest(
        torch_build,
        os.uname().machine,
        _FLAGS,
        [path.read_bytes() for path in (*SOURCES, *sorted(_FOLDER.glob("*.h")))],
    )
    return cache_folder() / "native" / f"bufops_{key}.so"


def build() -> Path:
    """The library for this torch, built first if the cache lacks it or holds a damaged one."""
    path = library_path()
    if not _is_intact(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_intact(path):
                    _compile(path)
        except OSError as error:
            raise RuntimeError(
                f"torch_bufops could not build its C++ library in {path.parent}: {error}. "
                "BUFOPS_CACHE_DIR can name another folder."
            ) from error
    return path


def _seal(path: Path, code: bytes) -> bytes:
    """Ends the file, where the loader does not look. The loader itself would run damaged code, or crash."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _is_intact(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return content[-_SEAL_BYTES:] == _seal(path, content[:-_SEAL_BYTES])


def _compile(path: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(
            f"torch_bufops builds a small C++ library on first import, and found no compiler named {compiler[0]!r}. "
            "Install g++ 10 or newer (apt install g++, or dnf install gcc-c++), or set CXX."
        )

    def run(*arguments: object) -> None:
        done = subprocess.run([*compiler, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"torch_bufops could not build its C++ library: {shlex.join(done.args)}\n{done.stderr}")

    with TemporaryDirectory(dir=path.parent) as folder, ThreadPoolExecutor() as pool:
        objects = [Path(folder, f"{source.stem}.o") for source in SOURCES]
        includes = (f"-I{_TORCH / 'include'}", f"-I{CUDA_HEADERS}")
        list(pool.map(lambda source, target: run(*_FLAGS, *includes, "-c", source, "-o", target), SOURCES, objects))
        draft = Path(folder, path.name)
        run("-shared", *objects, f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl", "-o", draft)
        code = draft.read_bytes()
        draft.write_bytes(code + _seal(path, code))
        draft.replace(path)  # only a finished library ever has the final name


torch.ops.load_library(str(build()))
operators = torch.ops.bufops
