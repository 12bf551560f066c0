"""The Lua scripts in lua/. Every key is declared, and every call inside takes one key: a
multi-key command across slots breaks scripting for all clients of Valkey 9.1.0.
"""

import hashlib
import re
from functools import cache
from importlib.resources import files

from keysweep.client.link import Command


@cache
def script(*names: str) -> bytes:
    """These files as one script, without the comments and indents that would travel for nothing."""
    folder = files("keysweep.client").joinpath("lua")
    source = b"".join(folder.joinpath(f"{name}.lua").read_bytes() for name in names)
    return re.sub(rb"(?m)^\s*(--.*\n)?", b"", source)


def by_digest(command: Command) -> Command:
    """The same EVAL, for a server that has just been sent its script."""
    assert isinstance(command[1], bytes)
    return (b"EVALSHA", _digest(command[1]), *command[2:])


@cache
def _digest(source: bytes) -> bytes:
    return hashlib.sha1(source, usedforsecurity=False).hexdigest().encode()
