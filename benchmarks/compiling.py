"""Compile one function under several backends, and check ours before it is timed."""

import types
from functools import partial

import torch
from support import judge
from support.kernels import kernels_run


def random(*shape, scale=1.0, grad=False):
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale).requires_grad_(grad)


def weight(rows, columns, grad=False):
    return random(rows, columns, scale=columns**-0.5, grad=grad)


def compiled(fn, *args, **settings):
    """A call of `fn` with a code object of its own, so that no contender looks through another's guards."""
    private = types.FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    return partial(torch.compile(private, dynamic=False, fullgraph=True, **settings), *args)


def ours(fn, *args, **options):
    """`fn` under our backend, once it has met the numerics rule with our kernels in the profile."""
    call = compiled(fn, *args, backend="bufops", options={f"bufops.{name}": on for name, on in options.items()})
    judge.execute(call.func, args)
    with kernels_run("cuda") as names:
        result = judge.execute(call.func, args)
    assert names, "no kernel of ours ran"
    judge.verdict(fn.__name__, result, fn, args)
    return call


def with_backward(call):
    """A training step: `call`, then the gradients of all its arguments that want one."""
    leaves = [argument for argument in call.args if argument.requires_grad]
    upstream = torch.randn_like(call())
    return lambda: torch.autograd.grad(call(), leaves, upstream)


def peak_mb(step):
    """What a step allocates beyond its inputs."""
    step()
    torch.cuda.synchronize()  # meanwhile autograd's thread lets go of that step's gradients
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
