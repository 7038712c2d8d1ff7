"""What each pass earns: a two-layer model that it acts on, compiled with it and with `bufops.skip` naming it.

A vocabulary shrinks with its model, so that the classifier keeps its share of the step. Steps are replayed as CUDA
graphs.
"""

from dataclasses import replace

import pytest
import torch
from fp8_jobs import WeightOnlyDecodingStep, under_torchao
from jobs import JOBS, DecodingStep, GraphedStep, Job, Step
from model_worker import Worker, all_prepared, measure_workers, selected_cases

from torch_bufops.backend.pipeline import SKIPPABLE

LLAMA = {"num_hidden_layers": 2, "vocab_size": 16032}
GPT2 = {"num_hidden_layers": 2, "vocab_size": 8377}
WIDE_LAYERS = LLAMA | {"hidden_size": 2048, "num_key_value_heads": 8, "pad_token_id": 0}
QWEN3_SMALL = WIDE_LAYERS | {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
VIT = JOBS["vit:infer"].resized(num_hidden_layers=2)
WORKLOADS = {
    **{f"llama:{mode}": JOBS[f"llama1b:{mode}"].resized(**LLAMA) for mode in ("infer", "train")},
    **{f"llama:step{rows}": JOBS[f"llama1b:decode{rows}"].resized(**LLAMA) for rows in (1, 32)},
    "llama:lora": replace(JOBS["llama1b:train"].resized(**LLAMA), lora=torch.bfloat16),
    "llama:fp32_lora": JOBS["llama1b:lora"].resized(**LLAMA),
    "llama:weight_only": replace(JOBS["llama1b:decode1"].resized(**LLAMA), step=WeightOnlyDecodingStep),
    "llama:torchao": under_torchao("llama1b:train").resized(**LLAMA),
    "llama:fp8": JOBS["llama1b:infer"].resized(**LLAMA),
    "llama:fp8_train": JOBS["llama1b:train"].resized(**LLAMA),
    "qwen3:train": Job("qwen3", 8, 2048, QWEN3_SMALL, trains=True),
    "gpt2:train": JOBS["gpt2:train"].resized(**GPT2),
    "gpt2:finetune": replace(JOBS["llama1b:finetune"], family="gpt2", config=GPT2),
    "gpt2:loss": replace(JOBS["gpt2:train"].resized(**GPT2), output="loss"),
    **{
        f"packed:{name}": replace(JOBS["packed:train"].resized(layers=1), attention=name) for name in ("flex", "varlen")
    },
    **{f"phi3:{mode}": Job("phi3", 4, 2048, WIDE_LAYERS, trains=mode == "train") for mode in ("infer", "train")},
    "phi3:step1": Job("phi3", 1, 1024, WIDE_LAYERS, step=DecodingStep),
    "glm4:infer": Job("glm4", 4, 2048, LLAMA | {"pad_token_id": 0}),
    "gpt2:logits_in_graph": JOBS["gpt2:train"].resized(**GPT2),
    **{f"moe:{mode}": JOBS[f"moe_body:{mode}"].resized(num_hidden_layers=1) for mode in ("infer", "train")},
    "moe:step1": JOBS["moe:decode1"].resized(num_hidden_layers=2, vocab_size=16032),
    "gpt_oss:train": Job("gpt_oss", 8, 1024, {"num_hidden_layers": 1}, trains=True, attention="eager", output="hidden"),
    "flux:infer": JOBS["flux:infer"].resized(num_layers=1, num_single_layers=2),
    "sd3:layer_norm": JOBS["sd3:infer"].resized(num_layers=2, qk_norm="layer_norm"),
    "qwen_image:infer": JOBS["qwen_image:infer"].resized(num_layers=1),
    "vit:infer": VIT,
    "vit:train": replace(VIT, trains=True),
    "vit:narrow": replace(VIT.resized(hidden_size=192, intermediate_size=768, num_attention_heads=3), batch=1024),
    "vit:written_out": replace(VIT, attention="eager"),
}
DECODING_PASSES = ("few_row_matmuls", "fold_around_few_rows", "fold_norms", "write_caches", "load_weights_early")
DECODING_PASSES += ("store_decoding_masks", "join_counters", "multiply_outer_products")
# A pass that is not named here is tried on "llama:infer".
ACTS_ON = {
    "drop_second_softmax": ["vit:written_out"] if torch.__version__ >= "2.14" else [],  # older ones write no second
    "share_padded_copies": ["gpt2:logits_in_graph"],
    "spell_moments_as_means": ["vit:narrow", "sd3:layer_norm"],
    **{name: ["moe:infer"] for name in ("route_tokens", "fuse_gathers", "unroll_gathered_sums")},
    **{name: ["moe:train"] for name in ("gather_for_scatters", "move_row_scales", "gather_again_in_backward")},
    **{name: ["gpt_oss:train"] for name in ("save_interleaved_whole", "pack_interleaved", "sum_groups_by_matmul")},
    "compact_embedding_gradients": ["moe:train"],
    "read_chosen_weights": ["moe:step1"],
    **{f"fuse_{name}_attention": [f"packed:{name}"] for name in ("flex", "varlen")},
    "fuse_losses": ["gpt2:loss"],
    **{name: ["llama:step1", "llama:step32"] for name in DECODING_PASSES},
    **{name: ["flux:infer"] for name in ("move_concatenations", "store_in_concatenations")},
    "respell_rotations": ["qwen_image:infer"],
    "patches_as_matmuls": ["vit:infer"],
    **{name: ["gpt2:train"] for name in ("returned_logits", "pack_attention_gradients", "pack_dropout_draws")},
    "replay_decoding_steps": [],  # it changes no kernel, and saves only the time of the host
    "fuse_column_sums": ["gpt2:train", "vit:train"],
    "fuse_norms": ["flux:infer", "qwen3:train"],
    "arrange_adapters": ["llama:lora", "llama:fp32_lora"],
    "cast_weights_together": ["gpt2:finetune"],
    "share_quantized_operands": ["llama:fp8"],
    "fuse_row_casts": ["llama:fp8"],
    "scale_after_matmuls": ["llama:weight_only"],
    "transpose_in_casts": ["llama:torchao"],
    "find_maxima_by_tiles": ["llama:fp8_train"],
    "split_projections": ["phi3:infer", "phi3:train", "phi3:step1"],
    "widen_partial_rotations": ["glm4:infer"],
    "store_tables": ["llama:train", "qwen3:train"],
}
SKIPPED = {"gpt2:logits_in_graph": "returned_logits", "vit:written_out": "fuse_attention"}  # on both sides


@pytest.fixture(scope="module")
def workers(request):
    """By workload and skipped pass."""
    wanted = [(case["workload"], skip) for case in selected_cases(request) for skip in ("", case["name"])]
    started = {}
    for workload, skip in dict.fromkeys(wanted):
        options = {"bufops.skip": f"{skip} {SKIPPED.get(workload, '')}"}
        options["bufops.precision"] = "fp8" if "fp8" in workload else "same"
        job = WORKLOADS[workload]
        job = replace(job, step=GraphedStep) if job.step is Step else job
        started[workload, skip] = Worker(job, "bufops", options, is_small=True)
    with all_prepared(started.values()):
        yield started


@pytest.mark.parametrize(
    ("name", "workload"), [(name, workload) for name in SKIPPABLE for workload in ACTS_ON.get(name, ["llama:infer"])]
)
def test_pass(contest, workers, name, workload):
    pair = {"bufops": workers[workload, ""], "without": workers[workload, name]}
    kernels_with, kernels_without = measure_workers(contest, pair, 1.01).values()
    contest.note(f"kernels take {kernels_with.total():.3f} ms with it and {kernels_without.total():.3f} ms without")
    ours, theirs = (worker.facts["result"].float() for worker in pair.values())
    assert torch.dist(ours, theirs) <= 0.05 * theirs.norm()
    if name != "load_weights_early":  # which changes an argument alone
        assert kernels_with.keys() != kernels_without.keys(), f"{name} changes no kernel of {workload}"
