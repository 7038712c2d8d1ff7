"""One evaluation of a loss, a chunk of tokens at a time.

The needed tokens are sorted to the front, and the kernels read on the device how many there are. Only one chunk's
logits exist at once. They become their own gradient in place, so nothing is computed twice.
"""

import contextlib
from dataclasses import replace
from functools import lru_cache

import torch

from ...epilogue.rows import Port, RowBuilder, RowProgram
from ...kernels.hopper import BAND_ROWS, processors
from ...runtime.views import ALIGNED_COLUMNS, ceil_div, round_up
from . import factored
from .programs import TrainedLoss, bias_of, from_logits, gradient_of, holders
from .screening import screening
from .steps import ChunkSum, Kernels, Steps

Tensor = torch.Tensor

CHUNK_TOKENS = 4096  # over all heads: enough K for the weight gradient to hide the traffic of its sum
CHUNK_CLASSES = 32768  # with fewer, a chunk has more tokens, so that its work outlasts its launches
LOGIT_PADDING = 64  # lets TMA address any vocabulary. What lands in the padding is never read as a class.
FULL_WAVES = 6 / 7  # tiles that keep the GPU this busy gain too little from split-K to be worth its workspace
STATISTICS = ("needed", "shift", "total", "label_logit")  # what backward needs of each token, beside kept logits
_LOGITS, _MATMUL = "cross_entropy_logits", "cross_entropy_mm"


def chunk_size(tokens: int, width: int, classes: int, heads: int, sums_weights: bool, usual: int | None = None) -> int:
    """All tokens at once, unless chunks repay the byte that they add to each element of the weight's gradient.

    `usual` is the size for one head with many classes. Smaller chunks take less memory and more time.
    """
    size = round_up((usual or CHUNK_TOKENS) * max(CHUNK_CLASSES // classes, 1) // heads, BAND_ROWS)
    return tokens if sums_weights and (tokens - size) * heads <= width // 2 else size


def padded(classes: int) -> int:
    return round_up(classes, LOGIT_PADDING)


class Evaluation:
    """`tensors` holds by name all that the programs read and write for each token or class, and the gradients to fill.

    A head's hidden states and weight are x_ and w_, followed by the name of its logits.
    """

    def __init__(self, loss: TrainedLoss, tensors: dict[str, Tensor], classes: int, kernels: Kernels | None) -> None:
        self.loss, self.tensors, self.classes, self.kernels = loss, tensors, classes, kernels
        self.like = tensors[f"x_{loss.heads[0].name}"]
        self.tokens = len(tensors["needed"])
        self.is_factored = bool(kernels) and self.like.dtype == torch.bfloat16 and factored.is_factored(loss)
        self._sums: dict[str, ChunkSum] = {}
        self._leaves_rows = False

    def screen(self) -> None:
        """Finds the needed tokens, and checks the labels."""
        program, device = screening(self.loss), self.like.device
        labels = torch.empty(len(program.outputs) - 1, self.tokens, dtype=torch.int64, device=device)
        self.tensors |= {f"labels{index}": each for index, each in enumerate(labels)}
        every = torch.arange(self.tokens, device=device), self.like.new_full((), self.tokens, dtype=torch.int32)
        Steps(*every, self.kernels).rows(program, self.tensors)
        check_labels(labels, self.classes)

    def chunks(self, size: int) -> list[Steps]:
        needed = self.tensors["needed"].bool()
        order = needed.argsort(descending=True, stable=True)
        starts = torch.arange(0, self.tokens, size, dtype=torch.int32, device=order.device)
        counts = needed.sum(dtype=torch.int32).clamp_(min=1) - starts  # the first chunk must start each sum
        chunks = [Steps(*each, self.kernels) for each in zip(order.split(size), counts, strict=True)]
        for name, gradient in self.tensors.items():
            if name.startswith("of_w_"):
                self._sums[name] = ChunkSum(gradient, len(chunks))
        for port in (each for each in self.loss.trained if f"summed_{each.name}" in self.tensors):
            wide = torch.promote_types(self.like.dtype, torch.float32)
            self._sums[port.name] = ChunkSum(self.like.new_empty(self.classes, ALIGNED_COLUMNS, dtype=wide), 1)
        return chunks

    def new_logits(self, rows: int) -> Tensor:
        return self.like.new_empty(rows, padded(self.classes))

    def forward(self, steps: Steps, logits: list[Tensor], differentiates: bool) -> None:
        """Fills `logits`, one for each head, or uses them up for the gradients."""
        own = self._own(steps, logits)
        if self.is_factored:
            self._exponentials(steps, own, logits[0][: len(steps.tokens)])
            return self._from_statistics(steps, own, True, differentiates)
        for port, buffer in zip(self.loss.heads, logits, strict=True):
            rows = own[f"rows_{port.name}"] = own[f"x_{port.name}"].index_select(0, steps.tokens)
            weight, bias = own[f"w_{port.name}"], own.get(bias_of(port.name))
            steps.multiply(_LOGITS, rows, weight.T, buffer[: len(rows)], bias=bias)
            own[gradient_of(port)] = own[port.name]
        if differentiates:
            return self._from_logits(steps, own, from_logits(self.loss, True))
        return steps.rows(from_logits(TrainedLoss(self.loss.program), True), own)

    def backward(self, steps: Steps, logits: list[Tensor]) -> None:
        """From what `forward` left in `logits`, for all tokens. It can run again.

        The gradient of the hidden states stays in the order of the rows, so that it needs no second buffer.
        """
        own, self._leaves_rows = self._own(steps, logits), True
        if self.is_factored:
            of_x, of_weight = (own.get(f"of_{each}_{self.loss.heads[0].name}") for each in "xw")
            if of_x is not None and of_weight is not None and _busy_share(of_x) >= FULL_WAVES:
                own["rows"] = of_x  # until the weight's gradient is made
            self._from_statistics(steps, own, False, True)
        else:
            self._from_logits(steps, own, from_logits(self.loss, False))

    def backward_from_returned(self, steps: Steps, logits: Tensor, has_statistics: bool) -> None:
        """From all tokens' logits, in their own order."""
        program = _by_tokens(from_logits(self.loss, False, has_statistics))
        self._from_logits(steps, self.tensors | {self.loss.heads[0].name: logits}, program)

    def finish(self) -> None:
        for name, total in self._sums.items():
            total.finish()
            if not name.startswith("of_w_"):
                self.tensors[f"summed_{name}"].copy_(total.result[:, 0])

    def _own(self, steps: Steps, logits: list[Tensor]) -> dict[str, Tensor]:
        views = (each[: len(steps.tokens), : self.classes] for each in logits)
        return self.tensors | {port.name: view for port, view in zip(self.loss.heads, views, strict=True)}

    def _from_logits(self, steps: Steps, own: dict[str, Tensor], program: RowProgram) -> None:
        for name, axes in (each.port for each in program.outputs):
            if axes == "mn" and name not in own:
                own[name] = self.new_logits(len(steps.tokens))[:, : self.classes]
        steps.rows(program, own)
        for port in self.loss.trained:
            if port.axes == "mn":
                if f"of_w_{port.name}" in own and f"rows_{port.name}" not in own:
                    own[f"rows_{port.name}"] = own[f"x_{port.name}"].index_select(0, steps.tokens)
                self._to_layer(steps, port, own[gradient_of(port)], own.get(f"rows_{port.name}"), None)
            elif port.axes == "n":
                names = [gradient_of(holders(self.loss)[port]), f"{gradient_of(port)}_rest"]
                for slopes in (own[name] for name in names if name in own):
                    self._sums[port.name].add(steps, slopes, slopes.new_ones(len(slopes), ALIGNED_COLUMNS))

    def _exponentials(self, steps: Steps, own: dict[str, Tensor], buffer: Tensor) -> None:
        """The repair's launches have no rows, unless the inspection gives them some."""
        (head,), rows = self.loss.heads, len(steps.tokens)
        x, weight = own[f"x_{head.name}"], own[f"w_{head.name}"]
        own |= {"x": x, "rows": x.new_empty(rows, x.shape[1]), "slopes": own[head.name]}
        own |= {"row_shift": x.new_empty(rows, dtype=torch.float32), "row_label": x.new_empty(rows, dtype=torch.int32)}
        steps.rows(
            factored.preparation(self.loss),
            own | {"label_weights": weight.index_select(0, own["labels0"][steps.tokens])},
        )
        program = factored.exponentials(self.loss)
        sides = [own[name][steps.tokens] if axes == "t" else own[name] for name, axes in program.inputs if axes != "mn"]
        spec = factored.epilogue_of(program, x.dtype, tuple(each.dtype for each in sides))
        sums = x.new_empty(spec.shape_of(spec.outputs[-1], (rows, 0), self.classes), dtype=torch.float32)
        steps.matmul(spec, "m", own["rows"], weight.T, *sides, *[buffer] * (len(spec.outputs) - 1), sums)
        untimed = self.kernels and self.kernels.untimed()  # they seldom have work
        repairs = Steps(steps.tokens, torch.zeros_like(steps.count), untimed)
        counts = {"counts": steps.count.expand(rows), "repairs": repairs.count.expand(rows, 1)}
        steps.rows(factored.inspection(), own | counts | {"sums": sums.sum(0)})
        repairs.multiply("cross_entropy_repair", own["rows"], weight.T, buffer, bias=own.get(bias_of(head.name)))
        repairs.rows(factored.repair(self.loss), own)

    def _from_statistics(
        self, steps: Steps, own: dict[str, Tensor], writes_results: bool, differentiates: bool
    ) -> None:
        (head,), rows, trained = self.loss.heads, len(steps.tokens), self.loss.trained
        x, scales_rows = own[f"x_{head.name}"], differentiates and f"of_w_{head.name}" in own
        own |= {"x": x, "slopes": own[head.name], "factors": x.new_empty(rows, dtype=torch.float32)}
        if scales_rows and "rows" not in own:
            own["rows"] = x.new_empty(rows, x.shape[1])
        biases = [port for port in trained if port.axes == "n" and differentiates]
        bias_rows = x.new_zeros(rows, ALIGNED_COLUMNS) if biases else own["slopes"]
        program = factored.from_statistics(self.loss, writes_results, differentiates, scales_rows)
        steps.rows(program, own | {"bias_rows": bias_rows[:, 0]})
        if differentiates and head in trained:
            self._to_layer(steps, head, own["slopes"], own.get("rows"), own["factors"])
        for port in biases:
            self._sums[port.name].add(steps, own["slopes"], bias_rows)

    def _to_layer(self, steps: Steps, head: Port, slopes: Tensor, rows: Tensor | None, factors: Tensor | None) -> None:
        """The gradient of the logits is `slopes`, with each row times its factor. `rows` already hold that factor."""
        of_x, weight = self.tensors.get(f"of_x_{head.name}"), self.tensors[f"w_{head.name}"]
        total = None if rows is None else self._sums.get(f"of_w_{head.name}")
        if of_x is not None and not self._leaves_rows:
            product = of_x.new_empty(len(slopes), of_x.shape[1])
            steps.multiply(_MATMUL, slopes, weight, product, factors=factors)
            steps.rows(_scatter(), {"rows": product, "all": of_x})
        elif of_x is not None and rows is not of_x:
            with total.vacated() if total else contextlib.nullcontext():  # for the partial sums of split-K
                steps.multiply(_MATMUL, slopes, weight, of_x, factors=factors)
        if total and rows is not None:
            total.add(steps, slopes, rows)
        if of_x is not None and rows is of_x:
            steps.unsplit().multiply(_MATMUL, slopes, weight, of_x, factors=factors)


def _busy_share(result: Tensor) -> float:
    """Of the multiprocessors, over all waves of a matmul's largest tiles."""
    tiles = ceil_div(len(result), 128) * ceil_div(result.shape[1], 256)
    return tiles / round_up(tiles, processors(result.device))


def check_labels(labels: Tensor, classes: int) -> None:
    """To name a wrong one on a GPU we would have to wait for it, so the device asserts there."""
    advice = f"pass a class from 0 to {classes - 1}, or make it the ignore_index"
    is_right = labels == labels.clamp(0, classes - 1)
    if not labels.is_cpu:
        torch.ops.aten._assert_async.msg(is_right.all(), f"bufops: a loss's target is out of bounds; {advice}")
    elif not is_right.all():
        raise IndexError(f"bufops.linear_cross_entropy: target {int(labels[~is_right][0])} is out of bounds; {advice}")


@lru_cache
def _scatter() -> RowProgram:
    build = RowBuilder()
    build.write("all", "tn", build.read("rows", "mn"))
    return build.program("loss_scatter")


@lru_cache(maxsize=1024)
def _by_tokens(program: RowProgram) -> RowProgram:
    return replace(program, inputs=tuple(Port(name, axes.replace("m", "t")) for name, axes in program.inputs))
