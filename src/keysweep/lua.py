"""Loading the Lua scripts that a package keeps in its lua/ folder.

Every script declares its keys, and a call in it takes several keys only if all are declared and
so share a slot: a multi-key command across slots breaks scripting for all clients of Valkey 9.1.0.
"""

import hashlib
import re
from functools import cache
from importlib.resources import files


@cache
def load_script(package: str, *names: str) -> bytes:
    """Join these files into one script. Comments and indentation are removed to save bandwidth."""
    folder = files(package).joinpath("lua")
    source = b"".join(folder.joinpath(f"{name}.lua").read_bytes() for name in names)
    return re.sub(rb"(?m)^\s*(--.*\n)?", b"", source)


@cache
def script_sha(source: bytes) -> bytes:
    """The SHA1 that EVALSHA takes."""
    return hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
