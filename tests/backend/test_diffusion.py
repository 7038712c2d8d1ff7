"""diffusers transformers fuse alike as a whole, a block at a time, and at changing resolutions."""

import copy
from collections import Counter

import pytest
import torch
from support import diffusion, judge
from support.graphs import kernels_by_definition, outline, rewrites_only

pytestmark = pytest.mark.slow
pytest.importorskip("diffusers")

ONE_BLOCK = {"num_layers": 1, "attention_head_dim": 128, "num_attention_heads": 6}
SIZES = {
    "flux": ONE_BLOCK | {"num_single_layers": 1, "joint_attention_dim": 64, "pooled_projection_dim": 64},
    "qwen_image": ONE_BLOCK | {"joint_attention_dim": 64},
}
OPTIONS = {"bufops.simulate": True, "bufops.skip": ["few_row_matmuls"]}  # that kernel has no stand-in here


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("method", ["compile", "compile_repeated_blocks"])
@pytest.mark.parametrize(("family", "blocks", "norms_of_the_prompt"), [("flux", 2, 0), ("qwen_image", 1, 1)])
@torch.no_grad()
def test_no_head_norm_or_rope_is_left(family, blocks, norms_of_the_prompt, method, dynamic):
    model = diffusion.build(family, "cpu", **SIZES[family])
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    torch.compiler.reset()
    getattr(model, method)(backend="bufops", options=OPTIONS)
    with rewrites_only() as graphs, kernels_by_definition():
        for patches in (576, 676)[: 1 + dynamic]:
            graphs.clear()
            inputs = diffusion.inputs_for(family, model, 1, patches)
            (got,) = model(**inputs)
    wide = {name: each.double() if torch.is_tensor(each) else each for name, each in inputs.items()}
    judge.compare(family, got, eager(**inputs)[0], exact(**wide)[0])
    left = Counter(name for graph in graphs for name in outline(graph).split())
    assert left["_fused_attention"] == blocks and left["_concatenate"] >= 3
    assert left["addmm"] == 0 and left["mean"] <= norms_of_the_prompt
