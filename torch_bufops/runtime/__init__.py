"""From a spec to a running kernel: planning, compiling, tuning and launching."""
