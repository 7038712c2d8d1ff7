"""`bufops.precision="fp8"`: which linear layers run in FP8, and how their operands are quantized."""
