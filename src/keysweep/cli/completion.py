"""Tab completion. Click writes the script; this puts it where the user's shell will load it."""

import os
from pathlib import Path

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from keysweep.errors import FailedError, RefusedError

_SCRIPTS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
_PATHS = {
    "bash": ".bash_completions/keysweep.sh",
    "zsh": ".zfunc/_keysweep",
    "fish": ".config/fish/completions/keysweep.fish",
}


def script(program: click.Command) -> str:
    return _SCRIPTS[_shell()](program, {}, "keysweep", "_KEYSWEEP_COMPLETE").source()


def install(program: click.Command) -> str:
    """Returns what to tell the user."""
    shell = _shell()
    path = Path.home() / _PATHS[shell]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(script(program))
        if shell == "bash":
            _add_line(Path.home() / ".bashrc", f"source '{path}'")
        elif shell == "zsh":
            _add_line(Path.home() / ".zshrc", "fpath+=~/.zfunc; autoload -Uz compinit; compinit")
    except OSError as error:
        raise FailedError(
            f"cannot write {error.filename or path}: {error.strerror}; "
            "print the script with --show-completion, and install it yourself"
        ) from None
    return f"Completion for {shell} is installed in {path}. Open a new terminal to use it."


def _shell() -> str:
    shell = Path(os.environ.get("SHELL", "")).name
    if shell not in _SCRIPTS:
        raise RefusedError(
            "completion works in bash, zsh and fish, and SHELL names none of them; "
            "set it for this command, as in `SHELL=zsh keysweep --install-completion`"
        )
    return shell


def _add_line(path: Path, line: str) -> None:
    with path.open("a+b") as file:
        file.seek(0)
        if os.fsencode(line) not in file.read():
            file.write(os.fsencode(f"\n{line}\n"))
