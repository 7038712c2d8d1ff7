"""The command line: `doctor` says what is installed and whether it works, and `compare` what a model gains.

Each of the doctor's examinations makes its own imports, so that one that fails hides no other.
"""

import argparse
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
import textwrap
from collections.abc import Callable

_WIDTH = 12


def _versions() -> str:
    packages = (f"{name} {importlib.metadata.version(name)}" for name in ("torch_bufops", "torch", "triton"))
    return ", ".join((*packages, f"Python {platform.python_version()} on {platform.machine()}"))


def _gpus() -> str:
    import torch

    from .kernels.hopper import is_hopper

    lines = []
    for index in range(torch.cuda.device_count()):
        verdict = "runs our kernels" if is_hopper(torch.device("cuda", index)) else "is not Hopper, so nothing is fused"
        lines.append(f"cuda:{index}, {torch.cuda.get_device_name(index)}, {verdict}")
    return "\n".join(
        [*(lines or ["none, so kernels run only in the simulator"]), f"torch's CUDA: {torch.version.cuda}"]
    )


def _driver() -> str:
    import torch

    from .toolchain.driver import check_driver

    return check_driver() if torch.version.cuda and torch.cuda.is_available() else "none in use"


def _settings() -> str:
    from .ops import switches

    on = [name for name in ("simulate", "force", "strict") if switches.is_set(name)]
    return ", ".join(f"BUFOPS_{name.upper()} is on" for name in on) or "the defaults"


def _compiler() -> str:
    command = [*shlex.split(os.environ.get("CXX") or "c++"), "--version"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("\n")[0]


def _library() -> str:
    from .runtime import native

    return f"loaded {native.library_path()}"


def _cache() -> str:
    from .runtime.cache import cache_folder

    folder = cache_folder()
    nearest = next(each for each in (folder, *folder.resolve().parents) if each.exists())
    access = "writable" if nearest.is_dir() and os.access(nearest, os.W_OK) else "not writable"
    return f"{folder}, {access}, with {len(list(folder.glob('tuning/*')))} tuning results"


def _backend() -> str:
    import torch

    if "bufops" not in torch.compiler.list_backends():
        raise RuntimeError("torch.compile does not know it; install the package with pip")
    return 'torch.compile finds "bufops"'


def _kernel() -> str:
    import torch

    from .kernels.hopper import is_hopper
    from .ops.gemm import gemm

    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    device = next(filter(is_hopper, gpus), torch.device("cpu"))
    os.environ["BUFOPS_SIMULATE" if device.type == "cpu" else "BUFOPS_FORCE"] = "1"
    a, b = (torch.randint(-2, 3, shape).bfloat16() for shape in ((40, 32), (32, 48)))  # the sums are exact
    torch.testing.assert_close(gemm(a.to(device), b.to(device)).cpu(), a @ b, rtol=0, atol=0)
    return f"a small matmul is right {'in the simulator' if device.type == 'cpu' else f'on {device}'}"


def _report(title: str, examine: Callable[[], str]) -> bool:
    try:
        text, healthy = examine(), True
    except Exception as error:  # whatever it is, the user came here to read it
        text, healthy = f"FAILED: {type(error).__name__}: {error}", False
    print(title.ljust(_WIDTH) + textwrap.indent(text, " " * _WIDTH).lstrip(), flush=True)
    return healthy


def doctor() -> bool:
    """Print the report. Returns whether everything works."""
    independent = {"Versions": _versions, "GPU": _gpus, "Driver": _driver}
    independent |= {"Compiler": _compiler, "Cache": _cache, "Backend": _backend}
    healthy = all([_report(title, examine) for title, examine in independent.items()])
    needing_the_last = {"Library": _library, "Settings": _settings, "Kernel": _kernel}
    return all(_report(title, examine) for title, examine in needing_the_last.items()) and healthy


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_bufops")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="print versions, GPU, build state and cache, and try a kernel")
    compare = commands.add_parser("compare", help="time a Hugging Face model under eager, Inductor and bufops")
    compare.add_argument("model", help="its name on the hub, or a folder")
    compare.add_argument("--batch", type=int, default=8, help="default: 8")
    compare.add_argument("--length", type=int, default=1024, help="in tokens; default: 1024, or the model's limit")
    compare.add_argument("--train", action="store_true", help="time forward and backward")
    given = parser.parse_args()
    if given.command == "doctor":
        sys.exit(not doctor())
    if min(given.batch, given.length) < 1:
        parser.error(f"--batch is {given.batch} and --length is {given.length}; both must be at least 1")
    from .backend.report.hugging_face import compare_pretrained

    print(compare_pretrained(given.model, given.batch, given.length, given.train))


if __name__ == "__main__":
    main()
