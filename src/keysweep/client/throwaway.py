"""A temporary server on a loopback port or a Unix socket. It and its files go with the block."""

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
from keysweep.client.link import Link, Reply, UnavailableError
from keysweep.client.node import Info
from keysweep.client.target import Login
from keysweep.errors import FailedError, RefusedError

Ask = Callable[..., Reply]

SERVERS = ("redis-server", "valkey-server")
GET_ONE = (
    "get one with `brew install valkey`, `apt install redis-server` or "
    "`micromamba install -c conda-forge valkey-server`, or name one with --server"
)
_LONGEST_FOLDER = 70  # a socket's path has about 100 bytes at most
_START_S = 30.0
_PORT_TRIES = 5
# The watchdog's input closes when this process ends, even by kill -9. It then cleans up.
_WATCHDOG = 'read -r _; kill -9 "$1"; rm -rf "$2"'


def find_server(given: str | None = None) -> str:
    for name in [given] if given else SERVERS:
        if path := shutil.which(name):
            return str(Path(path).absolute())
    problem = "neither redis-server nor valkey-server is on PATH"
    if given:
        problem = f"{given} is not a program"
    raise RefusedError(f"{problem}; {GET_ONE}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Throwaway:
    def __init__(
        self, program: str, *settings: str, port: int | None = None, is_private: bool = False
    ) -> None:
        """Each setting is a line of its configuration file. A private one has only a socket."""
        self._is_private = is_private
        self.program = program
        self.port = port or 0  # 0: a free one is chosen at the start
        self._settings = ("unixsocket socket", *settings) if is_private else settings
        self.process: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}"

    @property
    def endpoint(self) -> Address:
        if self._is_private:
            return Address(str(self.folder / "socket"), None)
        return Address("127.0.0.1", self.port)

    def __enter__(self) -> Self:
        may_change_port = not self.port
        self.port = 0 if self._is_private else self.port or free_port()
        is_too_long = self._is_private and len(tempfile.gettempdirb()) > _LONGEST_FOLDER
        self._folder = tempfile.TemporaryDirectory("", "keysweep-", "/tmp" if is_too_long else None)
        self.folder = Path(self._folder.name)
        try:
            for tries_left in reversed(range(_PORT_TRIES)):
                lines = [f"port {self.port}", "bind 127.0.0.1", 'save ""', *self._settings]
                (self.folder / "server.conf").write_text("\n".join(lines) + "\n")
                try:
                    self.start()
                    break
                except FailedError:
                    if not (tries_left and may_change_port and "already in use" in self.log):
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
        self._stop_watchdog()
        try:
            with (self.folder / "log").open("wb") as log:
                self.process = subprocess.Popen(
                    [self.program, "server.conf", *flags],
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=self._is_private,  # Ctrl-C must first stop its reader
                )
        except OSError as error:
            raise FailedError(f"cannot run {self.program}: {error.strerror}") from None
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "keysweep", str(self.process.pid), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # Wait for its log, not for a connection: another process could be on that port.
        deadline = time.monotonic() + _START_S
        while not any(line in self.log for line in ("eady to accept", "Sentinel ID")):
            if self.process.poll() is not None or time.monotonic() > deadline:
                log_tail = " ".join(self.log.splitlines()[-2:])
                raise FailedError(f"{self.program} did not start as a server: {log_tail}")
            time.sleep(0.005)

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self._stop_watchdog()  # before the wait frees the process id for someone else
            self.process.wait()

    def connect(self) -> Link:
        try:
            return Dialer.of(Login(), None, 0).dial(self.endpoint)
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

    def _stop_watchdog(self) -> None:
        if watchdog := self._watchdog:
            self._watchdog = None
            with watchdog:
                watchdog.kill()

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")
