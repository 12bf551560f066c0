"""The command line in a real process, forked from one that has done the imports already."""

import multiprocessing
import os
import pkgutil
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import keysweep
import unhurried
from keysweep.cli.main import main

_FORKS = multiprocessing.get_context("forkserver")
_MODULES = [each.name for each in pkgutil.walk_packages(keysweep.__path__, "keysweep.")]
_FORKS.set_forkserver_preload(
    [m for m in _MODULES if not m.startswith(("keysweep.lab", "keysweep.django", "keysweep._"))]
)


def _become_keysweep(arguments, folder, env, max_file_bytes):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    for number, flags in enumerate((os.O_RDONLY, os.O_WRONLY, os.O_WRONLY)):
        os.dup2(os.open(folder / str(number), flags | os.O_CREAT), number)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.argv = ["keysweep", *arguments]
    unhurried.install()
    main()


def run_forked(arguments, *, input="", env=None, max_file_bytes=None):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "0").write_text(input)
        settings = (arguments, folder, dict(env or os.environ), max_file_bytes)
        process = _FORKS.Process(target=_become_keysweep, args=settings)
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        outputs = [(folder / number).read_text() for number in "12"]
        return subprocess.CompletedProcess(arguments, process.exitcode, *outputs)
