"""Installs another revision of keysweep, so that it can be measured beside the working tree."""

import shlex
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from bench.harness import run


@contextmanager
def installed(revision: str) -> Iterator[str]:
    """The shell command that runs that revision, from a temporary virtual environment."""
    # The same client library on both sides, so that only keysweep's own code differs.
    pins = " ".join(f"{name}=={version(name)}" for name in ("redis", "hiredis"))
    with tempfile.TemporaryDirectory(prefix="keysweep-bench-") as folder:
        print(f"  installing {revision}", file=sys.stderr)
        run(f"git archive --prefix=source/ -o {folder}/source.tar {shlex.quote(revision)}")
        run(f"tar -xf {folder}/source.tar -C {folder}")
        run(f"{sys.executable} -m venv {folder}/venv")
        # A PYTHONPATH would make it import the working tree instead.
        prefix = f"env -u PYTHONPATH {folder}/venv/bin"
        run(f"{prefix}/pip install --quiet {folder}/source {pins}")
        yield f"{prefix}/keysweep"
