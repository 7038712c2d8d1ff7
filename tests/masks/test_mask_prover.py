"""Seeded random checks of the prover and the op table against evaluation."""

import itertools
import math
import random

import pytest
import torch
from mask_harness import Rewriting, positions, qkv, sdpa

from torch_bufops.backend.dynamo import Editor
from torch_bufops.backend.passes.masks import ALL_TRUE, CAUSAL, logic
from torch_bufops.backend.passes.masks.interpreter import Interpreter
from torch_bufops.backend.passes.masks.logic import Linear, Variable
from torch_bufops.backend.passes.masks.operators import RULES


def random_formula(rng, variables, depth):
    """A formula, and the same as a Python predicate."""
    if depth == 0:
        factors, offset = [rng.randint(-2, 2) for _ in variables], rng.randint(-4, 4)
        divisor, bound = rng.choice([1, 1, 2, 3]), rng.randint(-2, 2)
        term = sum((variable * factor for variable, factor in zip(variables, factors, strict=True)), Linear(offset))
        return (
            logic.at_least(term // divisor, bound),
            lambda point: (sum(x * f for x, f in zip(point, factors, strict=True)) + offset) // divisor >= bound,
        )
    (left, holds_left), (right, holds_right) = (random_formula(rng, variables, depth - 1) for _ in range(2))
    if rng.random() < 0.6:
        return logic.all_of([left, logic.negate(right)]), lambda point: holds_left(point) and not holds_right(point)
    return logic.any_of([left, right]), lambda point: holds_left(point) or holds_right(point)


def test_refutations_agree_with_enumeration():
    rng, impossible, refuted = random.Random(0), 0, 0
    variables = [Variable(name, Linear(0), Linear(4)).term for name in "xyz"]
    for _ in range(400):
        formula, holds = random_formula(rng, variables, rng.randint(1, 3))
        possible, proven = any(map(holds, itertools.product(range(5), repeat=3))), logic.never(formula)
        assert not (possible and proven)
        impossible, refuted = impossible + (not possible), refuted + proven
    assert refuted >= 0.8 * impossible > 40


def random_integers(rng, axis):
    if rng.random() < 0.55:
        return axis
    shapes = ["({} + {n})", "({} - {n})", "({} // {p})", "({} % {p})", "({} * {p})", "({} - {n}).abs()", "{}.flip(0)"]
    return rng.choice([*shapes, "{}.int()"]).format(
        random_integers(rng, axis), n=rng.randint(0, 3), p=rng.randint(1, 3)
    )


def random_mask(rng, depth):
    if depth == 0:
        left, right = random_integers(rng, "j"), random_integers(rng, "i")
        return rng.choice(
            [
                f"({left} {rng.choice(['<=', '<=', '<', '>', '>=', '==', '!='])} {right})",
                f"({left} - {right} >= {rng.randint(-8, 1)})",
                f"torch.ones_like(i + j, dtype=torch.bool).{rng.choice(['tril', 'triu'])}({rng.randint(-2, 2)})",
                "(j <= i)",
            ]
        )
    shapes = ["({} & {})", "({} & {})", "({} | {})", "({} ^ {})", "~{}", "{}.tril()", "{}.flip(0, 1)"]
    shapes += ["torch.where({}, {}, True)", "{}.clone().logical_and_({})", "({} & (data | {}))"]
    return rng.choice(shapes).format(random_mask(rng, depth - 1), random_mask(rng, rng.randrange(depth)))


@pytest.mark.parametrize(
    ("seed", "dynamic", "sizes"),
    [
        (0, False, [(6, 6)]),
        pytest.param(1, False, [(4, 7)], marks=pytest.mark.slow),
        (2, True, [(5, 7), (9, 3), (6, 6)]),
    ],
)
def test_proven_windows_equal_the_evaluated_masks(seed, dynamic, sizes):
    rng = random.Random(seed)
    sources = [random_mask(rng, rng.randint(0, 2)) for _ in range(40 if dynamic else 80)]
    make_masks = eval(f"lambda i, j, data: [{', '.join(sources)}]", {"torch": torch})

    def function(q, k, v, data):
        return [sdpa(q, k, v, mask) for mask in make_masks(*positions(q, k), data)]

    backend = Rewriting()
    compiled = backend.compile(function, dynamic=dynamic)
    for queries, keys in sizes:
        args = *qkv(queries, keys, grad=False), torch.rand(keys) < 0.5
        torch.testing.assert_close(compiled(*args), function(*args))
        i, j = positions(*args[:2])
        for source, mask, decision in zip(sources, make_masks(i, j, args[3]), backend.decisions, strict=True):
            if window := decision.window:
                left, right = (math.inf if side is None else side for side in (window.left, window.right))
                assert torch.equal(mask, (i - left <= j) & (j <= i + right)), source
            elif not dynamic and "data" not in source and "%" not in source and "//" not in source:
                assert not mask.all() and not torch.equal(mask, j <= i), f"missed {source}"
    windows = {decision.window for decision in backend.decisions}
    assert {ALL_TRUE, CAUSAL, None} < windows


def every_rule():
    x = torch.arange(-5, 43, 2).view(2, 3, 4)
    rows, columns, flags = torch.arange(2)[:, None], torch.arange(3) - 3, x % 3 == 0
    return [
        *(x.view(4, 6), x.permute(2, 0, 1), x.transpose(0, -1).reshape(3, 8), x[0].t(), x[:1].squeeze(0), x[...]),
        *(x[:, 1:, ::2], x[:, -2:], x[-1, :, 2], x.flip(0, -1), x.repeat(2, 1, 2, 1), x[:, None].expand(2, 2, 3, 4)),
        *(x[rows, columns], x[rows, :, columns], x[:, rows, columns], torch.cat([x, x[:, :1] * 2], 1), x.diff()),
        *(
            x.tril(1),
            x.triu(-1),
            torch.eye(2, 3),
            (x * 0 + 2).cumsum(1),
            x.detach(),
            torch.stack([x, -x], 1),
            torch.tensor(3),
        ),
        *(x // 4, x.div(3, rounding_mode="floor"), x % 5, -x, x.abs(), 3 - x, x - 3, x.maximum(-x), x.minimum(-x)),
        *(x < 3, x <= 3, x > 3, x >= 3, x == 3, x != 3, flags + (x > 9), flags * (x > 9), x.to(torch.int8)),
        *(~flags, flags & (x > 9), flags | (x > 9), flags ^ (x > 9), (x - 1).logical_not(), x.logical_and(flags)),
        *((x - 1).logical_or(flags), x.logical_xor(flags), torch.where(flags, x, 7), x.masked_fill(flags, 1)),
        *(torch.ones(2), torch.zeros(2), torch.full((2,), 0.3, dtype=torch.bfloat16), x.new_full((2,), 4)),
        *(torch.ones_like(x), torch.zeros_like(x), torch.full_like(x, 2), x.new_ones(2), x.new_zeros(2)),
        *(x.clone().zero_(), x.clone().fill_(2), x.clone().copy_(flags[0]), (1 - flags.float()) * -0.5),
    ]


def test_every_rule_gives_pytorchs_values():
    ops, expected = set(), every_rule()

    def backend(module, inputs):
        steps, interpreter = Editor(module).steps, Interpreter()
        for result, values in zip(steps[-1].operands, module(*inputs), strict=True):
            tensor = interpreter.read(result)
            for index in itertools.product(*map(range, values.shape)):
                ((_, value),) = tensor.at(tuple(map(Linear, index)))
                assert (value if isinstance(value, float) else value.constant()) == values[index].item(), (
                    result.step.name
                )
        ops.update(step.name for step in steps)
        return module.forward

    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(every_rule, backend=backend, fullgraph=True)(), expected)
    assert set(RULES) - ops <= {"lift_fresh_copy", "alias", "_unsafe_view"}
