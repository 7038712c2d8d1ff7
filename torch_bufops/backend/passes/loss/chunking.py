"""How many tokens' logits exist at once. Chunks save memory, and take time to add up the weight's gradient."""

import torch

from ....ops.losses import chunks
from ....ops.losses.factored import is_factored
from ....ops.losses.programs import TrainedLoss
from ....runtime.views import ceil_div
from ....toolchain.sizes import expression_of, hint_of
from ...options import Options

Tensor = torch.Tensor

# On a wider head, the usual chunks cost a plain cross-entropy more than Inductor's passes over the logits do.
WIDE_HEAD, WIDE_CHUNK_TOKENS = 2560, 24576


def chunk_tokens(loss: TrainedLoss, x: Tensor, trains_weight: bool, options: Options) -> int:
    """For one head with many classes."""
    if options.discard_logits:
        return chunks.CHUNK_TOKENS // 2
    tokens, width = map(hint_of, x.shape)
    if width > WIDE_HEAD and tokens > WIDE_CHUNK_TOKENS and _may_trade_memory(loss, x, trains_weight):
        return ceil_div(tokens, ceil_div(tokens, WIDE_CHUNK_TOKENS))
    return chunks.CHUNK_TOKENS


def is_one_chunk(loss: TrainedLoss, x: Tensor, weight: Tensor, trains_weight: bool) -> bool:
    """Forming the gradients early would then lower no peak, and backward would have to scale them."""
    (tokens, width), classes = map(hint_of, x.shape), hint_of(weight.shape[0])
    size = WIDE_CHUNK_TOKENS if width > WIDE_HEAD else chunks.chunk_size(tokens, width, classes, 1, True)
    return tokens <= size and _may_trade_memory(loss, x, trains_weight)


def _may_trade_memory(loss: TrainedLoss, x: Tensor, trains_weight: bool) -> bool:
    """A number of tokens that varies could grow without bound."""
    return trains_weight and expression_of(x.shape[0]).is_Integer and x.dtype == torch.bfloat16 and is_factored(loss)
