"""What a user can change, for the reasons that the passes give."""

USE_16_BITS = "Use model.to(torch.bfloat16), or run it under torch.autocast."
USE_HOPPER = "Move the model to an H100, H200 or GH200."

# By a part of the reason. Reasons with no entry are ours to fix.
_FIXES = {
    "float32 matmul": USE_16_BITS,
    "need both products in bfloat16": USE_16_BITS,
    "need a Hopper GPU": USE_HOPPER,
    "fallback_random asks": "Turn off Inductor's fallback_random.",
    "sdpa_kernel names": "Drop sdpa_kernel and torch.backends.cuda.enable_*_sdp; the backend times both kernels.",
    "separate matmuls: the result of": "Do not return or keep the attention weights: pass output_attentions=False.",
    "keeps its logits: they are used": "If nothing reads the logits in training, set the option bufops.discard_logits.",
    "no gradient for a bias": "Freeze the attention bias, if it need not learn.",
    "depends on the input": "Pass no attention mask where no sequence is padded.",
    "depends on data": "Pad to a fixed size, in place of selecting rows by their values.",
    "changes from call to call": "Keep the number fixed, or pass it as a tensor.",
    "differ in their grad mode": "Move the step out of torch.no_grad().",
    "differ in their autocast": "Keep these steps inside one torch.autocast block.",
}


def fix_for(reason: str) -> str:
    return next((fix for part, fix in _FIXES.items() if part in reason), "")
