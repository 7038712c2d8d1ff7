"""Find attention in Dynamo's graph, called or written out, and give it to the faster kernel."""

from .rewrite import fuse_attention

__all__ = ["fuse_attention"]
