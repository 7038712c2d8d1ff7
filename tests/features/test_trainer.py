"""The Hugging Face Trainer, as docs/variants.md sets it up."""

import peft
import pytest
import torch
import transformers
from support import models
from support.kernels import kernels_run

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 48, "num_attention_heads": 2}


def examples(count):
    generator = torch.Generator().manual_seed(0)
    tokens = [torch.randint(1, 9, (int(length),), generator=generator) for length in torch.arange(count) % 7 * 3 + 20]
    return [{"input_ids": each, "labels": each.masked_fill(torch.arange(len(each)) < 4, -100)} for each in tokens]


def padded(rows):
    def pad(name, value):
        return torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True, padding_value=value)

    tokens = pad("input_ids", 0)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": pad("labels", -100)}


def trainer_for(device, folder, lora, options):
    """With no options, the model runs eagerly."""
    model = models.build("llama", device, num_hidden_layers=1, num_key_value_heads=1, **SIZES).float()
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        )
    if options is not None:
        model.compile(backend="bufops", options=options)
    settings = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 3e-3, "report_to": []}
    settings |= {"bf16": True, "use_cpu": device == "cpu", "gradient_checkpointing": lora, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **settings)
    return transformers.Trainer(model, arguments, padded, examples(16), examples(2))


def logged(trainer, name):
    return torch.tensor([entry[name] for entry in trainer.state.log_history if name in entry])


@pytest.mark.parametrize(("lora", "discard"), [(False, False), (True, True)])
def test_it_trains_evaluates_and_resumes_as_in_eager(device, tmp_path, lora, discard):
    torch.compiler.reset()
    options = {"bufops.discard_logits": discard}
    eager, ours = (
        trainer_for(device, tmp_path / name, lora, each) for name, each in (("eager", None), ("ours", options))
    )
    eager.train()
    with kernels_run(device) as names:
        ours.train()
    assert {
        "bufops_attention_backward",
        "bufops_cross_entropy_logits" if discard else "bufops_cross_entropy_mm",
    } <= set(names)
    for name in ("loss", "grad_norm"):
        torch.testing.assert_close(logged(ours, name), logged(eager, name), rtol=0.02, atol=0)
    got, expected = (each.predict(examples(2)) for each in (ours, eager))
    torch.testing.assert_close(got.predictions, expected.predictions, atol=0.05, rtol=0.05)

    resumed = trainer_for(device, tmp_path / "ours", lora, options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "ours" / "checkpoint-2"))
    torch.testing.assert_close(logged(resumed, "loss"), logged(ours, "loss"), rtol=0.005, atol=0)
