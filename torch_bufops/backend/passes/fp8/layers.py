"""Find the linear layers in Dynamo's graph, and say which of them keep their precision."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ....kernels.fp8.recipe import ALIGNMENT
from ....toolchain.origin import module_path
from ....toolchain.sizes import depends_on_data, expression_of, hint_of
from ...dynamo import Editor
from ...dynamo.steps import INPUT, OUTPUT, Step, Value
from ...options import Options

# Quantizing moves M K + N K + M N elements, and the matmul's gain grows with M N K. Their ratio must reach this.
MIN_INTENSITY = 640
MIN_FLOPS = 2**34  # below this, the launches that quantize take what the matmul gains
MIN_COLUMNS = 256  # a thinner layer, such as an adapter, gains nothing even where its input is quantized anyway

_VIEWS = {"t", "transpose", "permute", "view", "_unsafe_view", "reshape", "alias", "expand", "squeeze", "unsqueeze"}
_COPIES = {"_to_copy", "clone", "detach"}
_RESCALINGS = {"add", "sub", "mul", "div", "tanh", "slice", "select", "index", "constant_pad_nd", "masked_fill"}
_SQUASHINGS = {"sigmoid", "softplus", "sqrt", "exp"}  # of a router's scores, on their way to a choice
_DECISIONS = {"_softmax", "_log_softmax", "logsumexp", "cross_entropy_loss", "topk", "sort", "argmax", "multinomial"}
_DECISIONS |= {"binary_cross_entropy_with_logits"}


@dataclass(frozen=True)
class Layer:
    """`x @ weight.T + bias`, or with `is_transposed`, `x @ weight + bias`. With `offsets` it is a layer of experts."""

    step: Step
    x: Value
    weight: Value
    bias: Value | None
    is_transposed: bool
    offsets: Value | None = None

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K, in the call that is being compiled."""
        *tokens, depth = self.x.example.shape
        rows = hint_of(self.x.example.numel()) // max(hint_of(depth), 1) if tokens else 1
        return rows, hint_of(self.weight.example.shape[self.is_transposed - 2]), hint_of(depth)

    @property
    def groups(self) -> int:
        return hint_of(self.offsets.example.numel()) if self.offsets else 1


def linear_layers(editor: Editor) -> list[Layer]:
    steps = editor.find("linear", "addmm", "mm", "matmul", "_grouped_mm")
    return [layer for step in steps if not step.is_draft and (layer := _layer_at(step))]


class Selection:
    """Judges each layer beside the others of its graph."""

    def __init__(self, editor: Editor, layers: list[Layer], options: Options) -> None:
        self._options = options
        self._vocabularies = {hint_of(step["weight"].example.shape[0]) for step in editor.find("embedding")}
        self._widths = {layer.sizes[2] for layer in layers if not layer.offsets}
        self._columns: Counter[Value] = Counter()  # of all the layers that read one tensor, which is quantized once
        for layer in layers:
            self._columns[_origin(layer.x)] += layer.sizes[1]

    def reason_to_keep(self, layer: Layer) -> str:
        """Why the layer keeps its precision, or nothing if it runs in FP8."""
        rows, columns, depth = layer.sizes
        if any(matches(pattern, module_path(layer.step.node)) for pattern in self._options.fp8_exclude):
            return "bufops.fp8_exclude names it"
        if layer.offsets and "fuse_epilogues" in self._options.skip:
            return "bufops.skip names fuse_epilogues, which quantizes experts"
        if not layer.offsets and self._is_head_or_router(layer):
            return "it is a head or a router"
        if not all(isinstance(size, int) and size % ALIGNMENT == 0 for size in layer.weight.shape[-2:]):
            return f"FP8 needs a weight whose sizes are fixed multiples of {ALIGNMENT}"
        if depends_on_data(expression_of(layer.x.example.numel())):
            return "its number of rows depends on data"
        if 0 in (*layer.sizes, layer.groups):
            return "it is empty"
        joint = self._columns[_origin(layer.x)]
        is_intense = layer.groups / rows + 1 / joint + 1 / depth <= 1 / MIN_INTENSITY
        gains = is_intense and 2 * rows * joint * depth >= MIN_FLOPS
        return "" if (gains and columns >= MIN_COLUMNS) or self._options.force else "it is too small to gain"

    def _is_head_or_router(self, layer: Layer) -> bool:
        """Its results are scores to decide by; or they are returned, and are no hidden states."""
        logits, columns = layer.step.result, layer.sizes[1]
        if any(step.name in _DECISIONS for step in _readers(logits, _RESCALINGS | _SQUASHINGS)):
            return True
        is_returned = any(step.name == OUTPUT for step in _readers(logits, _RESCALINGS))
        return is_returned and (columns in self._vocabularies or columns not in self._widths) and not _is_split(layer)


def matches(pattern: str, path: str) -> bool:
    """Whether a shell-style pattern fits some whole, consecutive parts of a module's path."""
    return fnmatchcase(f".{path}.", f"*.{pattern}.*")


def _layer_at(step: Step) -> Layer | None:
    if step.name == "_grouped_mm":
        layer = Layer(step, step["self"], step["mat2"], None, True, step["offs"])
        is_plain = (layer.x.rank, layer.weight.rank) == (2, 3) and not step["bias"]
        return layer if is_plain and step.result.dtype == layer.x.dtype else None
    if step.name == "linear":
        layer = Layer(step, step["input"], step["weight"], step["bias"], False)
    elif step.name == "addmm":
        if (step["alpha"], step["beta"]) != (1, 1):
            return None
        layer = Layer(step, step["mat1"], step["mat2"], step["self"], True)
    else:
        layer = Layer(step, step.operands[0], step.operands[1], None, True)
    has_weight = layer.weight.rank == 2 and (step.name == "linear" or _origin(layer.weight).step.name == INPUT)
    has_plain_bias = not layer.bias or layer.bias.shape == step.result.shape[-1:]
    return layer if has_weight and has_plain_bias and step.result.dtype == layer.x.dtype else None


def _origin(value: Value) -> Value:
    while value.step.name in _VIEWS | _COPIES and not value.step.obstacle:
        value = value.step.source
    return value


def _is_split(layer: Layer) -> bool:
    """Whether it is cut into attention heads, as the values are that a model returns in its cache."""
    views = (step.result for step in _readers(layer.step.result, set()) if step.name in _VIEWS)
    return any(view.rank > 3 and view.shape[-1] != layer.step.result.shape[-1] for view in views)


def _readers(value: Value, through: set[str]) -> Iterator[Step]:
    """The steps that read `value`: directly, or behind views, copies and steps of these names on it alone."""
    found, size = [value], hint_of(value.example.numel())
    for each in found:  # which grows
        for step in each.users:
            yield step
            others = [other for other in step.inputs if other not in found and other.example.is_floating_point()]
            is_alone = all(hint_of(other.example.numel()) < size for other in others)
            if step.name in _VIEWS | _COPIES | through and is_alone:
                found += [result for result in step.results if result not in found]
