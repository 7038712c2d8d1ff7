from unittest import mock

import pytest
import torch
from support.fp8 import scaled_grouped_product


@pytest.fixture
def scaled_grouped_mm():
    """Gives `torch._scaled_grouped_mm` a kernel on the CPU, which refuses what the one on Hopper does."""

    def checked(a, b, of_a, of_b, offsets=None, *rest, **options):
        on_meta = (
            each if each is None else torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
            for each in (a, b, of_a, of_b, offsets)
        )
        torch._scaled_grouped_mm(*on_meta, *rest, **options)
        assert not any(size % 16 for size in b.shape[-2:])
        return scaled_grouped_product(a, b, of_a, of_b, offsets).bfloat16()

    library, kernel = torch.library.Library("aten", "IMPL"), mock.Mock(wraps=checked)
    library.impl("_scaled_grouped_mm", kernel, "CPU")
    yield kernel
    library._destroy()
