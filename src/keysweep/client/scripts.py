"""The Lua scripts that run on a server during a change."""

from keysweep.client.link import Command
from keysweep.lua import load_script, script_sha


def script(*names: str) -> bytes:
    """These files from client/lua/, joined into one script."""
    return load_script("keysweep.client", *names)


def as_evalsha(command: Command) -> Command:
    """Turn an EVAL into an EVALSHA, for a server that has just been sent the script."""
    assert isinstance(command[1], bytes)
    return (b"EVALSHA", script_sha(command[1]), *command[2:])
