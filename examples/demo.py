"""Compile a small transformer with backend="bufops", check it against eager, and print the report.

On a Hopper GPU it also times a step. Anywhere else the same kernels run in the simulator, at a smaller size.
"""

import copy
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import torch_bufops
from torch_bufops.kernels.hopper import is_hopper


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


def median_ms(contenders, x):
    """The GPU throttles under load, so the contenders take turns."""
    times = {name: [] for name in contenders}
    for _ in range(11):
        for name, model in contenders.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            for _ in range(10):
                model(x)
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) / 10)
    return {name: statistics.median(each) for name, each in times.items()}


@torch.no_grad()
def main():
    on_gpu = torch.cuda.is_available() and is_hopper(torch.device("cuda", 0))
    device, layers, shape = ("cuda", 4, (16, 1024, 768)) if on_gpu else ("cpu", 1, (2, 64, 128))
    options = {} if on_gpu else {"bufops.simulate": True}
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(shape[-1]) for _ in range(layers))).to(device, torch.bfloat16)
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)

    print(torch_bufops.explain_with(model, {"options": options}, x), end="\n\n")

    compiled = torch.compile(model, backend="bufops", options=options)
    exact = copy.deepcopy(model).double()(x.double())
    ours, eager = ((each(x) - exact).abs().max().item() for each in (compiled, model))
    print(f"Largest error against float64: {ours:.3g} compiled, {eager:.3g} eager")
    assert ours <= 2 * eager

    if on_gpu:
        times = median_ms({"bufops": compiled, "inductor": torch.compile(model), "eager": model}, x)
        print(
            f"One forward pass on {torch.cuda.get_device_name()}:",
            *(f"{name} {ms:.2f} ms;" for name, ms in times.items()),
        )
    else:
        print(
            "No Hopper GPU: the kernels ran in the simulator, so no time was measured, for a kernel or for the model."
        )


if __name__ == "__main__":
    main()
