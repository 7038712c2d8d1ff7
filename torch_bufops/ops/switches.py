"""The environment's switches, which govern both the backend and the operators."""

import os


def is_set(name: str) -> bool:
    """Whether BUFOPS_<NAME> is on. It is read at every use."""
    variable = f"BUFOPS_{name.upper()}"
    value = os.environ.get(variable, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{variable}={os.environ[variable]!r} is neither on nor off; set it to 1 or 0")
    return value in ("1", "true", "yes", "on")
