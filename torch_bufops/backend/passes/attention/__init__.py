"""Give attention to our kernels: called or written out in Dynamo's graph, FlexAttention and `varlen_attn` later."""

from .flex import fuse_flex_attention
from .rewrite import fuse_attention
from .varlen import fuse_varlen_attention

__all__ = ["fuse_attention", "fuse_flex_attention", "fuse_varlen_attention"]
