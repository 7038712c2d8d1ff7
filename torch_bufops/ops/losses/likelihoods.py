"""PyTorch's two losses over class indices, for each token of a program over rows."""

from ...epilogue.builder import Value
from ...epilogue.rows import RowBuilder


def negative_likelihood(
    build: RowBuilder, logarithms: Value, target: Value, ignore_index: int, class_weights: Value | None
) -> Value:
    counts = build("ne", target, ignore_index)
    weighted = build("mul", logarithms, class_weights) if class_weights else logarithms
    return build("where", counts, build("mul", build.pick(weighted, build("where", counts, target, 0)), -1), 0)


def cross_entropy(
    build: RowBuilder, scores: Value, target: Value, ignore_index: int, smoothing: float, class_weights: Value | None
) -> Value:
    logarithms = build.log_softmax(scores)
    loss = negative_likelihood(build, logarithms, target, ignore_index, class_weights)
    if not smoothing:
        return loss
    total = build.reduce("row_sum", build("mul", logarithms, class_weights) if class_weights else scores)
    mean = build("div", total, build.width(scores))
    # A sum that does not wait for the softmax takes no sweep of its own.
    mean = mean if class_weights else build("sub", mean, build.logsumexp(scores))
    share = build.number(smoothing)
    loss = build("sub", build("mul", loss, build("sub", 1, share)), build("mul", mean, share))
    return build("where", build("ne", target, ignore_index), loss, 0)
