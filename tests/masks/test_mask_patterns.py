"""Masks that the graph proves, and near misses that it must not."""

import math

import pytest
import torch
from mask_harness import Rewriting, assert_same, positions, qkv, rewritten, sdpa

from torch_bufops.backend.passes.masks import ALL_TRUE, CAUSAL, MaskChange, Window

CHANGE_FOR = {ALL_TRUE: MaskChange.DROPPED, CAUSAL: MaskChange.CAUSAL}


def lowest():
    """Not a global, which `dynamic=True` would turn into an input of the graph."""
    return torch.finfo(torch.float32).min


def ones(i, j):
    return torch.ones(i.shape[0], j.shape[0], dtype=torch.bool)


def filled_in_place(i, j):
    mask = torch.full((i.shape[0], j.shape[0]), lowest())
    mask.masked_fill_(j < i + 1, 0)
    return mask[None, None]


def narrowed_in_place(i, j):
    mask = ones(i, j)
    mask &= j <= i
    return mask


def one_packed_sequence(i, j):
    position = (j + 5)[None].expand(2, -1)
    document = (torch.diff(position, prepend=position[:, :1] - 1) != 1).cumsum(-1)
    batch = torch.arange(2)[:, None, None, None]
    return (j <= i) & (document[batch, i] == document[batch, j])


def two_packed_sequences(i, j):
    position = j % 3
    document = (torch.diff(position, prepend=position[:1] - 1) != 1).cumsum(-1)
    return (j <= i) & (document[i] == document[j])


def written_through_a_view(i, j):
    mask = j <= i
    mask[0].fill_(True)
    return mask


def written_by_setitem(i, j):
    mask = j <= i
    mask[:, 1] = False
    return mask


def source_written(i, j):
    i.view(-1).add_(1)
    return j <= i


def base_written_after_view(i, j):
    base = j <= i
    view = base[None]
    base.logical_not_()
    return view


def written_through_data(i, j):
    mask = j <= i
    mask.data.logical_not_()
    return mask


def written_by_out(i, j):
    mask = j <= i
    torch.ge(j, i, out=mask)
    return mask


def transposed_in_place(i, j):
    mask = j <= i
    mask.transpose_(0, 1)
    return mask


@torch.library.custom_op("mask_tests::open_first_row", mutates_args=["mask"])
def open_first_row(mask: torch.Tensor) -> None:
    mask[0] = True


def written_by_custom_op(i, j):
    mask = j <= i
    open_first_row(mask)
    return mask


def long_chain(i, j):
    for _ in range(150):
        i = i + 1
    return j + 149 <= i


PROVEN = {
    "comparison": (lambda i, j: j <= i, CAUSAL),
    "negation": (lambda i, j: ~(j - i > 0), CAUSAL),
    "tril": (lambda i, j: ones(i, j).tril(), CAUSAL),
    "transposed triu": (lambda i, j: ones(i, j).triu().T, CAUSAL),
    "minus infinity": (lambda i, j: torch.full((i.shape[0], j.shape[0]), -math.inf).triu(1), CAUSAL),
    "where": (lambda i, j: torch.where(j <= i, torch.tensor(0.0), lowest()), CAUSAL),
    "inverted and scaled": (lambda i, j: (1.0 - (j <= i).float()) * lowest(), CAUSAL),
    "filled in place": (filled_in_place, CAUSAL),
    "narrowed in place": (narrowed_in_place, CAUSAL),
    "tril in place": (lambda i, j: ones(i, j).tril_(), CAUSAL),
    "one packed sequence": (one_packed_sequence, CAUSAL),
    "source written": (source_written, Window(None, 1)),
    "ones": (ones, ALL_TRUE),
    "zero bias": (lambda i, j: torch.zeros(1, j.shape[0]), ALL_TRUE),
    "rows from zero": (lambda i, j: (i >= 0).expand(2, 1, -1, j.shape[0]), ALL_TRUE),
    "causal window": (lambda i, j: (j <= i) & (j > i - 3), Window(2, 0)),
    "two-sided window": (lambda i, j: (i - j).abs() <= 2, Window(2, 2)),
    "one past the diagonal": (lambda i, j: j <= i + 1, Window(None, 1)),
    "anti-causal": (lambda i, j: j >= i, Window(0, None)),
    "diagonal": (lambda i, j: i == j, Window(0, 0)),
}

UNPROVEN = {
    "short of the diagonal": (lambda i, j: j < i, "not proven"),
    "one hole": (lambda i, j: (j <= i) & ~((i == 4) & (j == 2)), "not proven"),
    "prefix": (lambda i, j: (j <= i) | (j < 2), "not proven"),
    "chunks": (lambda i, j: (j <= i) & (i // 3 == j // 3), "not proven"),
    "per head": (lambda i, j: j <= i + torch.arange(4)[:, None, None] // 3, "not proven"),
    "per batch": (lambda i, j: j <= i + torch.arange(2)[:, None, None, None], "not proven"),
    "two packed sequences": (two_packed_sequences, "cumsum"),
    "ones as a bias": (lambda i, j: (j <= i).float(), "bias"),
    "weak bias": (lambda i, j: torch.where(j <= i, 0.0, -5.0), "bias"),
    "zero times infinity": (lambda i, j: (j > i).float() * -math.inf, "mul"),
    "rounded positions": (lambda i, j: (j + 512).bfloat16() <= (i + 512).bfloat16(), "floating-point"),
    "wrapped positions": (lambda i, j: (j + 125).to(torch.int8) <= (i + 125).to(torch.int8), "overflow"),
    "overflow": (lambda i, j: j + (2**63 - 3) <= i + (2**63 - 3), "overflow"),
    "random": (lambda i, j: (j <= i) & (torch.rand(j.shape) < 2), "rand"),
    "written through a view": (written_through_a_view, "in place"),
    "written by setitem": (written_by_setitem, "through a view"),
    "base written after view": (base_written_after_view, "not proven"),
    "written through data": (written_through_data, "not proven"),
    "written by out": (written_by_out, "depends on"),
    "transposed in place": (transposed_in_place, "in place"),
    "written by custom op": (written_by_custom_op, "open_first_row"),
    "long chain": (long_chain, "depends on"),
}


def attention_with(make_mask):
    return lambda q, k, v: sdpa(q, k, v, make_mask(*positions(q, k)))


@pytest.mark.parametrize("name", PROVEN)
def test_proven_for_every_length_by_one_graph(name):
    make_mask, window = PROVEN[name]
    function, backend = attention_with(make_mask), Rewriting()
    compiled = backend.compile(function, dynamic=True)
    for length in (6, 3, 11):
        assert_same(compiled, function, qkv(length))
    assert (backend.decision.window, backend.decision.change) == (window, CHANGE_FOR.get(window, MaskChange.NONE))
    (call,) = backend.calls
    assert (call.attn_mask is None, call.is_causal) == (window in CHANGE_FOR, window == CAUSAL)


@pytest.mark.parametrize("name", UNPROVEN)
def test_near_miss_keeps_its_mask(name):
    make_mask, reason = UNPROVEN[name]
    decision = rewritten(attention_with(make_mask), *qkv()).decision
    assert decision.window is None and not decision.changed
    assert reason in decision.reason


@pytest.mark.parametrize(
    ("queries", "keys", "shift", "window"),
    [(4, 7, 0, CAUSAL), (7, 4, 0, CAUSAL), (4, 7, 3, Window(None, 3)), (1, 7, 6, ALL_TRUE), (1, 7, 0, CAUSAL)],
)
def test_unequal_lengths_align_top_left(queries, keys, shift, window):
    assert rewritten(attention_with(lambda i, j: j <= i + shift), *qkv(queries, keys)).decision.window == window


def test_dynamic_cache_offset_is_not_causal():
    function = attention_with(lambda i, j: j <= i + (j.shape[0] - i.shape[0]))
    assert not rewritten(function, *qkv(5, 7), dynamic=True).decision.changed
    assert rewritten(function, *qkv(1, 7), dynamic=True).decision.change is MaskChange.DROPPED


@pytest.mark.parametrize(("length", "dynamic", "window"), [(6, False, CAUSAL), (7, False, None), (6, True, None)])
def test_window_is_causal_only_if_it_covers_every_length(length, dynamic, window):
    function = attention_with(lambda i, j: (j <= i) & (i - j < 6))
    assert rewritten(function, *qkv(length), dynamic=dynamic).decision.window == (window or Window(5, 0))


def test_declared_maximum_length_makes_a_window_causal():
    function, backend, args = attention_with(lambda i, j: (j <= i) & (i - j < 16)), Rewriting(), qkv(grad=False)
    for tensor in args:
        torch._dynamo.mark_dynamic(tensor, 2, min=2, max=16)
    torch.testing.assert_close(backend.compile(function, dynamic=None)(*args), function(*args))
    assert backend.decision.window == CAUSAL


def test_lowest_float16_does_not_hide_large_scores():
    function = attention_with(lambda i, j: torch.where(j <= i, 0.0, torch.finfo(torch.float16).min).half())
    assert not rewritten(function, *qkv(dtype=torch.float16)).decision.changed


def test_finite_bias_with_empty_rows_is_no_window():
    function = attention_with(lambda i, j: torch.where((i - j).abs() <= 1, 0.0, lowest()))
    assert rewritten(function, *qkv(7, 3)).decision.window is None


def test_data_is_never_trusted():
    def function(q, k, v, mask):
        return sdpa(q, k, v, mask.tril())

    backend, full = Rewriting(), torch.ones(6, 6, dtype=torch.bool)
    compiled = backend.compile(function)
    assert_same(compiled, function, [*qkv(), full])
    assert_same(compiled, function, [*qkv(), full.triu(-1)])
    assert "the input `l_mask_`" in backend.decision.reason


def test_each_call_sees_the_mask_of_its_own_moment():
    def function(q, k, v):
        mask = ones(*positions(q, k))
        first = sdpa(q, k, v, mask)
        second = sdpa(first, k, v, mask.tril_())
        mask[:, 1] = False
        return sdpa(second, k, v, mask)

    backend = rewritten(function, *qkv(), aot=True)
    assert [decision.window for decision in backend.decisions] == [ALL_TRUE, CAUSAL, None]
