"""What the kernels assume of a Hopper GPU."""

from functools import cache

import torch

INSTRUCTION_CACHE_BYTES, INSTRUCTION_BYTES = 128 * 1024, 16
BAND_ROWS = 64  # rows of one wgmma
SIMULATED_CACHE_BYTES = 1 << 18  # small, so that small tests reach every rasterization
SIMULATED_PROCESSORS = 3  # few, so that small tests wrap their rings and run several tiles in a block


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) == (9, 0)


@cache
def processors(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).multi_processor_count
    return SIMULATED_PROCESSORS


@cache
def reusable_cache_bytes(device: torch.device) -> int:
    """What stays in L2. Each half keeps its own copy of what all blocks read, and results stream through both."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size // 4
    return SIMULATED_CACHE_BYTES
