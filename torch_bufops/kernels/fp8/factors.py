"""Find the inputs of an FP8 product's epilogue that are its scales."""

from functools import lru_cache

import torch

from ...epilogue.spec import Spec


@lru_cache(maxsize=1024)
def leading_factors(spec: Spec) -> tuple[tuple[int, ...], ...]:
    """For each N segment, the float32 vectors and scalars that multiply its sums before anything else does.

    Empty if there are none, or if the program has another use for one of them.
    """
    if not spec.fp8 or spec.fp8.has_blocks:
        return ()
    program = spec.program
    users = [[user for user, step in enumerate(program) if index in step.operands] for index in range(len(program))]
    inside: set[int] = set()  # the multiplications

    def inputs_of(index: int) -> list[int]:
        """The instructions that load the vectors of which this one is the product, or none."""
        step = program[index]
        if step.op == "input":
            kind = spec.inputs[int(step.literal or 0)]
            return [index] * (kind.dtype == torch.float32 and kind.axes.removeprefix("b") in ("", "m", "n"))
        parts = [inputs_of(each) for each in step.operands] if step.op == "mul" and len(users[index]) == 1 else []
        return [each for part in parts for each in part] if all(parts) else []

    def factors_of(value: int) -> list[int]:
        if len(users[value]) != 1 or value in spec.stored or program[user := users[value][0]].op != "mul":
            return []
        others = [each for each in program[user].operands if each != value]
        if not (found := others and inputs_of(others[0])):
            return []
        pending = [user, *others]
        for index in pending:  # which grows
            inside.add(index)
            pending += program[index].operands if index != user else ()
        return found + factors_of(user)

    sums = {step.literal: index for index, step in enumerate(program) if step.op == "acc"}
    found = [factors_of(sums[segment]) if segment in sums else [] for segment in range(spec.n_segments)]
    is_private = all(inside.issuperset(users[index]) for each in found for index in each)
    factors = tuple(tuple(int(program[index].literal or 0) for index in each) for each in found)
    return factors if is_private and all(factors) else ()
