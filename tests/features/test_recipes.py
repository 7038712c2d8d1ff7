"""Run the code of docs/recipes.md on small models. The libraries come with the extra `recipes`."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from support import models
from support.kernels import kernels_run
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import torch_bufops

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
SIZES = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 48, "num_hidden_layers": 1, "num_attention_heads": 1}


def follow(title, device, **names):
    """Returns the recipe's variables, once it has run our attention and our matmuls."""
    code = re.search(rf"^## {re.escape(title)}$.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]
    names |= {"torch": torch, "transformers": transformers}
    torch.compiler.reset()
    with kernels_run(device) as kernels:
        exec(code, names)
        names.get("then", lambda: None)()
    assert any("attention" in each for each in kernels) and any("mm" in each for each in kernels)
    return names


def llama(device):
    return models.build("llama", device, num_key_value_heads=1, **SIZES)


def rows(count=2):
    return [dict.fromkeys(("input_ids", "labels"), torch.arange(20) % 7 + 1)] * count


def loss_of(model):
    batch = {name: each.to(model.device) for name, each in transformers.default_data_collator(rows()).items()}
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return model(**batch).loss.item()


def test_trainer(device, tmp_path):
    model, settings = llama(device).float(), {"max_steps": 2, "use_cpu": device == "cpu", "report_to": []}
    before = loss_of(model)
    given = {"collator": transformers.default_data_collator, "data": rows(), "folder": str(tmp_path)}
    follow("The Hugging Face Trainer", device, model=model, settings=settings | {"learning_rate": 1e-3}, **given)
    assert loss_of(model) < before - 0.05


def test_lightning(device):
    model, loader = llama(device).float().train(), torch.utils.data.DataLoader(rows(4), batch_size=2)
    before = loss_of(model)
    settings = {"max_steps": 2, "accelerator": device, "devices": 1, "logger": False, "enable_checkpointing": False}
    follow(
        "Lightning", device, lightning=pytest.importorskip("lightning"), model=model, loader=loader, settings=settings
    )
    assert loss_of(model) < before - 0.05


def test_generate(device):
    model, prompt = llama(device).eval(), rows()[0]["input_ids"][None].to(device)
    settings = {"max_new_tokens": 3, "use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    with mock.patch.object(transformers.CompileConfig, "_compile_all_devices", True):  # else it leaves the CPU alone
        got = follow("`generate`", device, model=model, prompt=prompt, settings=settings)["tokens"]
    expected = model(got.sequences[:, :-1]).logits[:, -3:].float()
    torch.testing.assert_close(torch.stack(got.logits, 1), expected, atol=0.02, rtol=0.02)


@torch.no_grad()
def test_diffusers(device):
    sizes = {"in_channels": 8, "attention_head_dim": 64, "num_attention_heads": 1, "axes_dims_rope": (16, 24, 24)}
    sizes |= {"num_layers": 1, "num_single_layers": 1, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    transformer = pytest.importorskip("diffusers").FluxTransformer2DModel(**sizes).to(device, torch.bfloat16)
    shapes = [(1, 16, 8), (1, 8, 16), (1, 16), (1,), (16, 3), (8, 3)]
    inputs, got = [torch.randn(shape, device=device).bfloat16() for shape in shapes], []
    expected = transformer(*inputs).sample
    follow("diffusers", device, transformer=transformer, then=lambda: got.append(transformer(*inputs).sample))
    torch.testing.assert_close(got[0], expected, atol=0.05, rtol=0.05)


def test_sentence_transformers(device):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    encoder = library.SentenceTransformer(name, device=device, config_kwargs={"num_hidden_layers": 1})
    sentences = ["A matmul and its epilogue become one kernel.", "So does attention."]
    expected = encoder.encode(sentences)
    got = follow("sentence-transformers", device, encoder=encoder, sentences=sentences)["embeddings"]
    torch.testing.assert_close(got, expected, atol=0.01, rtol=0)


def test_fp8(device, capsys):
    model = llama(device)
    batch = {name: each.to(device) for name, each in transformers.default_data_collator(rows()).items()}
    follow("FP8", device, torch_bufops=torch_bufops, model=model, batch=batch)
    assert "FP8: 3 of " in capsys.readouterr().out and all(each.grad.isfinite().all() for each in model.parameters())


def test_fsdp2(device, tmp_path, monkeypatch):
    for name in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{name}_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1)
    try:
        model = llama(device).float().train()
        before, batch = loss_of(model), transformers.default_data_collator(rows())
        batches = [{name: each.to(device) for name, each in batch.items()}] * 2
        names = {"MixedPrecisionPolicy": MixedPrecisionPolicy, "fully_shard": fully_shard}
        follow("Pretraining with FSDP2", device, model=model, batches=batches, **names)
        assert loss_of(model) < before - 0.05
    finally:
        torch.distributed.destroy_process_group()
