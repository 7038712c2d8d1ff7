"""Two hundred steps of a small Llama on real text: Python's own language reference, byte by byte."""

import json
from pydoc_data.topics import topics

import torch
from harness import curves_file
from support import models
from support.kernels import kernels_run

STEPS, BATCH, LENGTH, DEVICE = 200, 16, 512, "cuda"
SMALL_LLAMA = {
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}


def loss_curve(backend):
    """As people train: fp32 weights under autocast, with AdamW."""
    text = torch.tensor(list("".join(topics.values()).encode()), device=DEVICE)
    model = models.build("llama", DEVICE, **SMALL_LLAMA).float().train()
    forward = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    starts = torch.randint(len(text) - LENGTH, (STEPS, BATCH), generator=torch.Generator().manual_seed(0))
    losses = []
    for batch in starts.to(DEVICE):
        tokens = text.unfold(0, LENGTH, 1)[batch]
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = forward(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def test_loss_curve(contest):
    with kernels_run(DEVICE) as names:
        curves = {"bufops": loss_curve("bufops")}
    curves |= {"inductor": loss_curve("inductor"), "eager": loss_curve(None)}
    ours, theirs = (float((curves[name] - curves["eager"]).abs().mean()) for name in ("bufops", "inductor"))
    contest.note(
        f"mean distance from eager's loss: {ours:.2g}, Inductor's {theirs:.2g}: {ours / theirs:.2f}x (target 2)"
    )
    if contest.saving:
        rounded = {name: [round(loss, 4) for loss in curve.tolist()] for name, curve in curves.items()}
        curves_file(torch.cuda.get_device_name()).write_text(json.dumps(rounded) + "\n")
    assert len(names) > STEPS and curves["bufops"][-1] < curves["bufops"][0] / 2
    assert ours <= 2 * theirs
