"""Replace linear layers and experts by their FP8 form, before autograd."""

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....ops.fp8_experts import fp8_grouped_mm
from ....ops.fp8_linear import fp8_linear
from ....toolchain.origin import module_path, source_of
from ...dynamo import Editor
from ...options import Options
from ...report.advice import USE_HOPPER
from ...report.sites import Fp8Layer, current_record
from .layers import Layer, Selection, linear_layers


def lower_precision(editor: Editor, options: Options) -> None:
    layers = linear_layers(editor) if options.precision == "fp8" else []
    selection = Selection(editor, layers, options)
    for layer in layers:
        node, device = layer.step.node, layer.x.example.device
        if not options.runs_kernels_on(device):
            raise RuntimeError(
                f"bufops.precision='fp8' needs a Hopper GPU, and {module_path(node) or 'a linear layer'} runs on "
                f"{device}. {USE_HOPPER} Or leave the option out."
            )
        if layer.x.dtype not in ((torch.bfloat16,) if layer.offsets else MATMUL_DTYPES):
            reason = f"a {layer.x.dtype} matmul keeps its precision"
        else:
            reason = selection.reason_to_keep(layer) or _replace(editor, layer)
        current_record().fp8.append(Fp8Layer(module_path(node), source_of(node), layer.sizes, reason))


def _replace(editor: Editor, layer: Layer) -> str:
    """Returns the reason, if it cannot."""
    try:
        rewrite, weight = editor.join([layer.step], layer.step.result), layer.weight
        if layer.offsets:
            rewrite.commit(rewrite(fp8_grouped_mm, layer.x, weight, layer.offsets))
        else:
            weight = rewrite(torch.ops.aten.t.default, weight) if layer.is_transposed else weight
            rewrite.commit(rewrite(fp8_linear, layer.x, weight, layer.bias))
    except Unsupported as reason:
        return str(reason)
    return ""
