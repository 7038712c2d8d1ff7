"""Seeded random programs around matmuls: views, aliasing, in-place changes, broadcasts, reductions and odd sizes.

They test the rewrites, so the rewritten graph is interpreted. BUFOPS_TEST_SEEDS=2000 makes a long run.
"""

import os
import random
import re
from unittest import mock

import pytest
import torch
from support import judge
from support.graphs import outline, rewrites_only

from torch_bufops import backend
from torch_bufops.backend.options import Options
from torch_bufops.backend.passes import split_projections
from torch_bufops.backend.passes.epilogues import candidates
from torch_bufops.backend.report.sites import recording
from torch_bufops.kernels.gemm.horizontal import APART, HorizontalTemplate
from torch_bufops.runtime import tuning

SEEDS = int(os.environ.get("BUFOPS_TEST_SEEDS", 40))


class Program:
    """Writes a function's source line by line, running each line to learn the shapes."""

    trained = slice(2)  # of the arguments

    def __init__(self, seed):
        self.choose = random.Random(seed)
        self.lines, self.args, self.scope = [], {}, {"torch": torch}
        self.rows = self.choose.choice([(6, 4), (2, 1), (3, 50), (1, 7)])
        self.columns = self.choose.choice([1, 6, 12, 24, 32, 128, 264, 320])
        self.x = self.argument(*self.rows, 8)
        self.values = [self.matmul()]
        for _ in range(self.choose.randint(2, 9)):
            step = self.choose.choice(
                [self.unary, self.side, self.pair, self.view, self.reduce, self.gate, self.join, self.heads] * 2
                + [self.change, self.norm]
            )
            self.values.append(step(self.choose.choice(self.values[-2:])))
        self.define({self.values[-1], self.choose.choice(self.values)})

    def define(self, results):
        parameters, body = ", ".join(self.args), "".join(f"    {line}\n" for line in self.lines)
        self.source = f"def program({parameters}):\n{body}    return {', '.join(sorted(results))},\n"
        exec(self.source, self.scope)

    def argument(self, *shape):
        name, order = f"a{len(self.args)}", self.choose.sample(range(len(shape)), len(shape))
        # Eighths add up exactly, so a wrong element stands out from rounding.
        tensor = (torch.randint(-4, 5, [shape[axis] for axis in order]) / 8).bfloat16()
        self.args[name] = tensor.permute([order.index(axis) for axis in range(len(shape))])
        self.scope[name] = self.args[name].clone()
        return name

    def emit(self, expression):
        self.lines.append(f"v{len(self.lines)} = {expression}")
        exec(self.lines[-1], self.scope)
        return f"v{len(self.lines) - 1}"

    def shape(self, name):
        return list(self.scope[name].shape)

    def matmul(self):
        x = self.x if not self.lines or self.choose.random() < 0.6 else self.argument(*self.rows, 8)
        if self.choose.random() < 0.3:
            return self.emit(f"{x} @ {self.argument(self.rows[0], 8, self.columns)}")
        bias = self.argument(self.columns) if self.choose.random() < 0.5 else None
        return self.emit(f"torch.nn.functional.linear({x}, {self.argument(self.columns, 8)}, {bias})")

    def unary(self, v):
        return self.emit(
            self.choose.choice(["{}.tanh()", "{} * 2", "-{}", "{}.clone()", "{}.contiguous()", "{}.sin()"]).format(v)
        )

    def side(self, v):
        shape = [size if self.choose.random() < 0.6 else 1 for size in self.shape(v)][self.choose.randint(0, 1) :]
        other = self.argument(*shape) + self.choose.choice(["", ".cos()", " * 2"])
        return self.emit(self.choose.choice(["{0} + {1}", "{1} * {0}", "{1} - {0}"]).format(v, other))

    def pair(self, v):
        alike = [name for name in self.values if self.shape(name) == self.shape(v)]
        return self.emit(f"{v} {self.choose.choice('+*-')} {self.choose.choice(alike)}")

    def view(self, v):
        shape = self.shape(v)
        one, other = (self.choose.randrange(len(shape)) for _ in range(2))
        options = [f"transpose({one}, {other})", f"unsqueeze({one})", f"flatten({min(one, other)}, {max(one, other)})"]
        options += [f"unflatten({one}, ({factor}, -1))" for factor in (2, 3) if shape[one] % factor == 0]
        options += [f"narrow({one}, {shape[one] // 2}, {shape[one] - shape[one] // 2})", f"reshape({shape[::-1]})"]
        return self.emit(f"{v}.{self.choose.choice(options)}")

    def reduce(self, v):
        axis = self.choose.choice([-1, -1, 0, self.choose.randrange(len(self.shape(v)))])
        forms = [
            "{0}.softmax({1})",
            "({0} * 0.5).log_softmax({1})",
            "{0}.logsumexp({1}, True)",
            "{0} - {0}.mean({1}, True)",
        ]
        forms += ["{0}.sum({1}, True)"] + ["{0}.mean({1})", "{0}.flatten(0, -2).sum(0)"] * (len(self.shape(v)) > 1)
        return self.emit(self.choose.choice(forms).format(v, axis))

    def gate(self, v):
        if self.shape(v)[-1] % 2:
            return self.unary(v)
        halves = self.emit(f"{v}.chunk(2, -1)")
        forms = ["{0}[0].tanh() * {0}[1]", "torch.cat([{0}[1] * {0}[0], -{0}[0]], -1)"]
        return self.emit(self.choose.choice(forms).format(halves))

    def heads(self, v):
        if self.shape(v)[-1] % 32:
            return self.view(v)
        size = self.choose.choice([size for size in (16, 32, 64) if self.shape(v)[-1] % size == 0])
        split = self.emit(f"{v}.unflatten(-1, (-1, {size}))" + self.choose.choice(["", ".movedim(-2, 0)"]))
        low, high = self.choose.choice([(f":{size // 2}", f"{size // 2}:"), ("::2", "1::2")])
        one, other = (self.emit(f"{split}[..., {index}]") for index in (low, high))
        forms = ["torch.cat([-{2}, {1}], -1) + {0}", "torch.stack([{1} * {2}, {1}], -1).flatten(-2)", "{1} * {2}"]
        forms += ["{0}.contiguous()", "{0} * {0}.mean(-1, True)", "torch.stack([{2}, {1}.tanh()])"]
        return self.emit(self.choose.choice(forms).format(split, one, other))

    def join(self, v):
        same = self.shape(v) == [*self.rows, self.columns]
        return self.emit(f"{v} {self.choose.choice('++*')} {self.matmul()}") if same else self.side(v)

    def norm(self, v):
        width = self.shape(v)[-1]
        gain = self.choose.choice([None, self.argument(width)])
        name = self.choose.choice(["layer_norm", "rms_norm"])
        normed = self.emit(f"torch.nn.functional.{name}({v}, ({width},), {gain}, eps=0.25)")
        projected = f"torch.nn.functional.silu(torch.nn.functional.linear({normed}, {self.argument(8, width)}))"
        return self.emit(projected) if self.choose.random() < 0.5 else normed

    def change(self, v):
        copy = self.emit(f"{v} * 1")
        self.emit(f"{copy}[..., :1].mul_(2)" if self.choose.random() < 0.5 else f"{copy}.add_(1)")
        return copy


class Network(Program):
    """Many matmuls that share inputs and feed each other, so that sums, gates and siblings compete for them."""

    trained = slice(None, None, 2)

    def __init__(self, seed):
        self.choose = random.Random(seed)
        self.lines, self.args, self.scope = [], {}, {"torch": torch}
        self.rows, self.columns = self.choose.choice([(2, 5), (12,)]), self.choose.choice([8, 64, 320])
        self.values = [self.argument(*self.rows, self.columns)]
        steps = [self.project, self.project, self.pair, self.terms, self.terms, self.packed, self.normed, self.unary]
        for _ in range(self.choose.randint(2, 7)):
            self.values.append(self.choose.choice([*steps, self.side, self.change])(self.choose.choice(self.values)))
        read = {name for line in self.lines if "_(" not in line for name in re.findall(r"\bv\d+", line)[1:]}
        unused = set(self.values[1:]) - read
        extra = self.choose.choice(["", "", ".sum(0)", ".sum(-1)"])
        self.define({self.project(self.values[-1]), *unused, self.emit(self.choose.choice(self.values[1:]) + extra)})

    def project(self, v, parts=1):
        weight = self.argument(parts * self.columns, self.columns)
        self.args[weight] /= 2 ** (self.columns.bit_length() // 2 - 1)
        bias = self.argument(parts * self.columns) if self.choose.random() < 0.3 else None
        return self.emit(f"torch.nn.functional.linear({v}, {weight}, {bias})")

    def terms(self, v):
        inputs = [self.choose.choice([v, v, *self.values]) for _ in range(self.choose.randint(2, 4))]
        terms = [self.project(each) for each in inputs] + self.choose.sample(self.values, self.choose.randint(0, 1))
        self.values += self.choose.sample(terms, self.choose.random() < 0.2)
        self.choose.shuffle(terms)
        while len(terms) > 1:
            form = self.choose.choice(["{} + {}"] * 4 + ["{}.tanh() * {}", "{} + {} * 0.5", "{} - {}"])
            terms.insert(self.choose.choice([0, 0, len(terms)]), self.emit(form.format(terms.pop(0), terms.pop(0))))
        return terms[0]

    def packed(self, v):
        parts = self.choose.randint(2, 4)
        chunks = self.emit(f"{self.project(v, parts)}.chunk({parts}, -1)")
        self.values += [self.emit(f"{chunks}[{index}].sin()") for index in range(2, parts)]
        return self.emit(f"{chunks}[0].tanh() * {chunks}[1]")

    def normed(self, v):
        name = self.choose.choice(["layer_norm", "rms_norm"])
        return self.emit(f"torch.nn.functional.{name}({v}, ({self.columns},), {self.argument(self.columns)}, eps=0.25)")


def check_meaning(program, seed):
    print(program.source)
    fn, args = program.scope["program"], list(program.args.values())
    for each in args[program.trained] if seed % 2 else ():
        each.requires_grad_()
    got = judge.execute(judge.compile_fresh(fn, "bufops", dynamic=seed % 5 == 0), args)
    # The interpreter rounds wherever Inductor would not, so this compares values and leaves the error rule to others.
    eager, exact = judge.execute(fn, args), judge.execute(fn, args, float64=True)
    for name, truth in exact.results.items():
        bound = 4 * (eager.results[name] - truth).abs().max() + 0.02 * truth.abs().max() + 1e-3
        assert got.results[name].shape == truth.shape and (got.results[name] - truth).abs().max() <= bound, name


def matmuls_left(graphs):
    return sum(name in ("mm", "bmm", "addmm") for graph in graphs for name in outline(graph).split())


@pytest.mark.parametrize("seed", range(SEEDS))
def test_rewrites_keep_the_meaning(seed, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        check_meaning(Program(seed), seed)
    assert graphs and not matmuls_left(graphs)


@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_whatever_tuning_answers_each_matmul_runs_once_where_the_report_says(seed, monkeypatch):
    chance, forced = random.Random(seed), seed % 3 == 0

    def choose(template):
        if isinstance(template, HorizontalTemplate):
            return "a tiling" if chance.random() < 0.7 else APART
        if not forced and chance.random() < 0.2:
            raise chance.choice([tuning.TooLarge, tuning.TooLarge, tuning.NoKernel])("refused")
        return next(iter(template.candidates()), None)

    def times(*_):
        return 1, chance.choice([0.5, 2, 2])

    options = Options(simulate=True, force=forced, skip=("few_row_matmuls",))  # that kernel has no stand-in here
    monkeypatch.setattr(backend, "split_options", lambda _: (options, {}))
    for module in (candidates, split_projections):
        monkeypatch.setattr(module, "BARE_MATMUL_FLOPS", chance.choice([0, 2**33]))
    with (
        rewrites_only() as graphs,
        recording() as record,
        mock.patch.multiple(tuning, choose=choose, time_against_baseline=times),
    ):
        check_meaning(Network(seed), seed)
    assert record.sites and matmuls_left(graphs) == sum(not site.fused for site in record.sites)
    assert not (forced and matmuls_left(graphs))
