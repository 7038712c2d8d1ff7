"""The one reader and editor of Dynamo's graph. Passes see functional ATen steps, and never the graph's nodes."""

from .editor import Editor
from .rewrite import Build, Rewrite
from .steps import Step, Value

__all__ = ["Build", "Editor", "Rewrite", "Step", "Value"]
