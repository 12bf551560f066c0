"""The Lua scripts in lua/. They are sent with EVAL, so no server needs to remember them."""

import re
from functools import cache
from importlib.resources import files


@cache
def script(name: str) -> bytes:
    source = files("keysweep.server").joinpath("lua", f"{name}.lua").read_bytes()
    return re.sub(rb"(?m)^\s*(--.*\n)?", b"", source)  # comments and indents travel for nothing
