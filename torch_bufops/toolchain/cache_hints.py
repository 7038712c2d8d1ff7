"""L2 eviction hints on TMA loads, which Gluon has only from Triton 3.9 on.

A kernel brackets the loads with two comments, and the hint is added to its PTX on the way to the assembler. A hint
changes no result.
"""

import re

BEGIN, END = "// evict first {", "// } evict first"

_BRACKETED = re.compile(f"{re.escape(BEGIN)}.*?{re.escape(END)}", re.DOTALL)
_LOAD = re.compile(r"((?:@%\w+\s+)?cp\.async\.bulk\.tensor\S*\.shared::\w+\.global\S*)(\s[^;]*);")
_HINTED = r"{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; \1.L2::cache_hint\2, policy; }"


def with_cache_hints(ptx: str) -> str:
    return _BRACKETED.sub(lambda bracketed: _LOAD.sub(_HINTED, bracketed[0]), ptx)
