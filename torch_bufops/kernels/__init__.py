"""The kernel families. Each folder holds a family's device code, and the template through which the runtime runs it."""
