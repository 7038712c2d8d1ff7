"""Start a persistent kernel on the GPU, or in the simulator if its tensors are on the CPU."""

import torch

from torch_bufops.check import simulate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def launch(kernel, device, *args, **kwargs):
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[(torch.cuda.get_device_properties(device).multi_processor_count,)](*args, **kwargs)
    else:
        simulate(kernel, (2,), *args, **kwargs)  # few blocks, so that each takes several tiles
