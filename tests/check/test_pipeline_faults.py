"""Each fault planted in a correct pipeline is reported with its kind, role and line."""

import pytest
import ring_gemm
import torch
from marked_lines import marked_line

from torch_bufops.check import FaultKind, KernelFault, simulate


def line(mark):
    return marked_line(ring_gemm.__file__, mark)


def fault_of(bug, **sizes):
    with pytest.raises(KernelFault) as caught:
        simulate(ring_gemm.kernel, (2,), *ring_gemm.arguments(*ring_gemm.problem(**sizes), bug))
    return caught.value


@pytest.mark.parametrize("blocks", [1, 3, 5])
@pytest.mark.parametrize(("rows", "depth", "stages"), [(512, 80, 3), (300, 8, 3), (129, 104, 2), (7, 16, 2)])
def test_correct_pipeline_is_clean_and_right(rows, depth, stages, blocks):
    a, b, c = ring_gemm.problem(rows, depth)
    simulate(ring_gemm.kernel, (blocks,), *ring_gemm.arguments(a, b, c, stages=stages))
    torch.testing.assert_close(c, (2 * a.double() @ b.double().T).bfloat16())


@pytest.mark.parametrize(
    ("bug", "kind", "role", "mark", "related_mark"),
    [
        ("lost loop variable", "phase", "consumer", "release", "release"),
        ("count too low", "phase", "consumer", "release", "release"),
        ("phase never flips", "phase", "consumer", "release", "wait full"),
        ("no wait for empty", "phase", "producer", "expect", "expect"),
        ("count too high", "deadlock", "consumer", "wait full", "wait empty"),
        ("last slot kept", "deadlock", "consumer", "wait full", "wait empty"),
        ("wrong first phase", "deadlock", "consumer", "wait full", "wait empty"),
        ("no wait for full", "read-before-full", "consumer", "mma", "load a"),
        ("early release", "overwritten-in-use", "producer", "load a", "mma"),
        ("mma wait too lax", "overwritten-in-use", "producer", "load a", "mma"),
        ("no store wait", "overwritten-in-use", "consumer", "stage", "store"),
        ("store wait too lax", "overwritten-in-use", "consumer", "stage", "store"),
        ("shared staging", "overwritten-in-use", "consumer", "stage", "store"),
        ("no fence", "missing-fence", "consumer", "store", "stage"),
        ("fence too early", "missing-fence", "consumer", "store", "stage"),
        ("too many bytes", "byte-count", "producer", "expect", "load b"),
        ("too few bytes", "byte-count", "producer", "expect", "load b"),
        ("one copy's bytes", "byte-count", "producer", "expect", "load b"),
        ("result not awaited", "accumulator-in-flight", "consumer", "use result", "mma"),
        ("no drain", "exit-in-flight", "consumer", "store", None),
        ("slot past the ring", "out-of-bounds", "producer", "pick slot", None),
        ("odd column", "misaligned", "producer", "load b", None),
        ("barrier not initialized", "barrier-misuse", "producer", "wait empty", None),
        ("same output tile", "global-race", "consumer", "store", None),
    ],
)
def test_planted_fault(bug, kind, role, mark, related_mark):
    fault = fault_of(bug)
    assert (fault.kind, fault.file, fault.line) == (FaultKind(kind), ring_gemm.__file__, line(mark))
    assert fault.role.startswith(role)
    if related_mark:
        assert line(related_mark) in [site.line for _, site in fault.related]


def test_deadlock_says_who_waits_on_what():
    fault = fault_of("count too high")
    assert "consumer (partition 0) waits for phase 1 of full[0], which has 0 of 1 arrivals" in str(fault)
    assert "consumer (partition 1) waits for phase 1 of full[0]" in str(fault)
    assert "producer (partition 2) waits for phase 0 of empty[0], which has 2 of 3 arrivals" in str(fault)


def test_byte_count_shows_both_numbers():
    assert "full[0] expects 4624 bytes, but its copies bring 4608" in str(fault_of("too many bytes"))


@pytest.mark.parametrize("bug", ["no fence", "no drain"])  # in a worker partition, and in the default one
def test_report_has_the_whole_call_chain(bug):
    fault = fault_of(bug)
    assert [frame.function for frame in fault.stack] == ["kernel", "consumer", "send"]
    assert [frame.line for frame in fault.stack[1:]] == [line("send"), line("store")]
    assert "tma_store(c, [row, 0], staging)" in str(fault)
    assert fault.block == (0, 0, 0)


def test_early_release_is_harmless_when_no_slot_is_reused():
    a, b, c = ring_gemm.problem(rows=128, depth=48)
    simulate(ring_gemm.kernel, (1,), *ring_gemm.arguments(a, b, c, "early release"))
    torch.testing.assert_close(c, (2 * a.double() @ b.double().T).bfloat16())
