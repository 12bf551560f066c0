"""The Lua scripts that run on a server during a change."""

from functools import cache
from importlib.resources import files

from keysweep.client.link import Command
from keysweep.lua import load_script, script_sha

_PACKAGE, _AFTER = "keysweep.client", "-- After: "


@cache
def script(name: str) -> bytes:
    """That file from client/lua/, after the files that its first line names."""
    first_line = files(_PACKAGE).joinpath(f"lua/{name}.lua").read_text("utf-8").partition("\n")[0]
    before = first_line.removeprefix(_AFTER).split() if first_line.startswith(_AFTER) else []
    return load_script(_PACKAGE, *before, name)


def script_names() -> list[str]:
    names = [file.name for file in files(_PACKAGE).joinpath("lua").iterdir()]
    return [name.removesuffix(".lua") for name in names if name.endswith(".lua")]


def as_evalsha(command: Command) -> Command:
    """Turn an EVAL into an EVALSHA, for a server that has just been sent the script."""
    assert isinstance(command[1], bytes)
    return (b"EVALSHA", script_sha(command[1]), *command[2:])
