"""Tuning, timing, compiling, launching and caching, for any kernel template."""
