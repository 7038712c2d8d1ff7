"""Lower `bufops::_fused_gemm` to one direct call in Inductor's wrapper, with outputs that Inductor allocates."""

import itertools
from typing import Any

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from ..kernels.gemm import call
from ..ops.fused import by_spec, fused_gemm, fused_gemm_single, kernel_arguments
from ..runtime.cache import digest
from ..toolchain.inductor import expression_of


class FusedGemm(ir.ExternKernel):
    def __init__(self, operands: list[Any], outputs: list[Any], arguments: tuple[Any, ...]) -> None:
        tensors, rest = [], iter(outputs)
        for spec, own in by_spec(arguments[0], operands):
            tensors += [*own, *itertools.islice(rest, len(spec.outputs))]
        layout = ir.NoneLayout(device=outputs[0].get_device())
        super().__init__(None, layout, self.unwrap_storage(tensors))
        self.arguments = arguments
        self.mutation_outputs = [ir.MutationOutput(layout, output, self) for output in outputs]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def get_unbacked_symbol_defs(self) -> Any:
        return ir.OrderedSet()

    def codegen(self, wrapper: Any) -> None:
        spec = self.arguments[0]
        name = f"bufops_{spec.split()[0]}_{digest(self.arguments)[:8]}"
        root = wrapper.get_root_graph() if hasattr(wrapper, "get_root_graph") else wrapper
        root.add_import_once(f"from {call.__name__} import kernel as bufops_kernel")
        root.add_import_once(f"{name} = bufops_kernel{self.arguments!r}")
        tensors: Any = self.inputs
        wrapper.writeline(f"{name}({', '.join(tensor.codegen_reference() for tensor in tensors)})")


@lowering.register_lowering(fused_gemm, type_promotion_kind=None)
def _lower(operands: list[Any], *arguments: Any) -> Any:
    if V.graph.cpp_wrapper:
        single = len(V.graph.current_node.meta["val"]) == 1
        handler = lowering.fallback_handler(fused_gemm_single if single else fused_gemm, add_to_fallback_set=False)
        return [handler(operands, *arguments)] if single else handler(operands, *arguments)
    # The kernel plans from the strides and addresses that it really gets, so any settled layout is right.
    settled = [ir.ExternKernel.realize_input(operand) for operand in operands]
    for operand in settled:
        ir.as_storage_and_layout(operand, freeze=True)
    outputs = []
    for fake in V.graph.current_node.meta["val"]:
        sizes, strides = (list(map(expression_of, numbers)) for numbers in (fake.shape, fake.stride()))
        outputs.append(lowering.empty_strided(sizes, strides, dtype=fake.dtype, device=fake.device))
    FusedGemm(settled, outputs, kernel_arguments(arguments))
    return outputs
