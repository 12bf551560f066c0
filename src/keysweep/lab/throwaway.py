"""A server of our own on a free loopback port, gone with its files when the block ends."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from keysweep.client.address import Address
from keysweep.client.dial import Dialer
from keysweep.client.info import Info
from keysweep.client.link import Link, Reply, UnavailableError
from keysweep.client.target import Login
from keysweep.errors import FailedError, RefusedError

Ask = Callable[..., Reply]

_START_S = 30.0
_PORT_TRIES = 5
# Its input ends when we do, however that comes about.
_UNDERTAKER = 'read -r _; kill -9 "$1"; rm -rf "$2"'


def find_server(given: str | None = None) -> str:
    for name in [given] if given else ["redis-server", "valkey-server"]:
        if path := shutil.which(name):
            return str(Path(path).absolute())
    raise RefusedError(
        (
            f"{given} is not a program"
            if given
            else "neither redis-server nor valkey-server is on PATH"
        )
        + "; get one with `brew install valkey`, `apt install redis-server` or "
        "`micromamba install -c conda-forge valkey-server`, or name one with --server"
    )


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Throwaway:
    def __init__(self, program: str, *settings: str, port: int | None = None) -> None:
        """Each setting is a line of the server's configuration file."""
        self.program = program
        self.port = port or free_port()
        self._may_move = port is None
        self._settings = settings
        self._folder = tempfile.TemporaryDirectory(prefix="keysweep-")
        self.folder = Path(self._folder.name)
        self.process: subprocess.Popen[bytes] | None = None
        self._undertaker: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        try:
            for tries_left in reversed(range(_PORT_TRIES)):
                lines = [f"port {self.port}", "bind 127.0.0.1", 'save ""', *self._settings]
                (self.folder / "server.conf").write_text("\n".join(lines) + "\n")
                try:
                    self.start()
                    break
                except FailedError:
                    if not (tries_left and self._may_move and "already in use" in self._log()):
                        raise
                    self.port = free_port()  # someone took it between our probe and the start
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._folder.cleanup()

    def start(self, *flags: str) -> None:
        """Start it, or start it again on the files that it left."""
        self._dismiss_undertaker()
        try:
            with (self.folder / "log").open("wb") as log:
                self.process = subprocess.Popen(
                    [self.program, "server.conf", *flags],
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
        except OSError as error:
            raise FailedError(f"cannot run {self.program}: {error.strerror}") from None
        self._undertaker = subprocess.Popen(
            ["/bin/sh", "-c", _UNDERTAKER, "keysweep", str(self.process.pid), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Its own log, not a connection, says that the port is ours and nobody else's.
        deadline = time.monotonic() + _START_S
        while not any(sign in self._log() for sign in ("eady to accept", "Sentinel ID")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                last_words = " ".join(self._log().splitlines()[-2:])
                raise FailedError(f"{self.program} did not start as a server: {last_words}")
            time.sleep(0.005)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self._dismiss_undertaker()  # before the wait frees the process id for someone else
            self.process.wait()

    def connect(self) -> Link:
        try:
            return Dialer.of(Login(), None, 0).dial(Address("127.0.0.1", self.port))
        except UnavailableError as error:
            raise FailedError(f"the throwaway server is gone: {error}") from None

    @contextmanager
    def talking(self) -> Iterator[Ask]:
        """Many commands on one connection. The server's errors are returned, not raised."""

        def ask(*words: str | bytes | int) -> Reply:
            return link.ask(tuple(w.encode() if isinstance(w, str) else w for w in words))[0]

        with closing(self.connect()) as link:
            try:
                yield ask
            except UnavailableError as error:
                raise FailedError(f"the throwaway server is gone: {error}") from None

    def call(self, *words: str | bytes | int) -> Reply:
        """One command on a connection of its own."""
        with self.talking() as ask:
            reply = ask(*words)
        if isinstance(reply, Exception):
            raise FailedError(f"the throwaway server says {reply}")
        return reply

    def info(self, section: str) -> Info:
        return Info([self.call("INFO", section)])

    def _dismiss_undertaker(self) -> None:
        if undertaker := self._undertaker:
            self._undertaker = None
            with undertaker:
                undertaker.kill()

    def _log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")
