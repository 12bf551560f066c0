"""The lab's web server: it serves the page's files, and runs the lessons for that page only."""

import asyncio
import secrets
import socket
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from keysweep.client.parallel import in_background
from keysweep.client.throwaway import Throwaway
from keysweep.errors import KeysweepError, RefusedError
from keysweep.lab.web.basics import Basics
from keysweep.lab.web.cursor import ScanCursor
from keysweep.lab.web.eviction import Eviction
from keysweep.lab.web.expired import ExpiredKeys
from keysweep.lab.web.freeing import Freeing
from keysweep.lab.web.lesson import Lesson
from keysweep.lab.web.listing import Listing
from keysweep.lab.web.names import Names
from keysweep.lab.web.storm import Storm
from keysweep.lab.web.ttls import Ttls

_LESSONS: dict[str, type[Lesson]] = {
    "basics": Basics,
    "names": Names,
    "listing": Listing,
    "cursor": ScanCursor,
    "freeing": Freeing,
    "ttls": Ttls,
    "expired": ExpiredKeys,
    "storm": Storm,
    "eviction": Eviction,
}
_MAX_BODY_BYTES = 16_384
_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # the address holds the token
    "X-Content-Type-Options": "nosniff",
}


@contextmanager
def open_lab(program: str, keys: int, port: int | None) -> Iterator[tuple[str, Future[None]]]:
    """The page's address, and a future that completes only if the web server fails.

    All work is on daemon threads, so the caller's thread is always free to take a signal and
    end the servers, whatever they are doing.
    """
    with ExitStack() as stack:
        listener = _listen(port or 0)
        lessons = {
            name: kind(stack.enter_context(Throwaway(program, *kind.settings)), keys)
            for name, kind in _LESSONS.items()
        }
        site = _Site(lessons, listener, secrets.token_urlsafe(16))
        yield site.url, in_background(lambda: asyncio.run(site.serve()))


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        raise RefusedError(
            f"cannot listen on port {port}, which may be in use; choose another, or drop --port"
        ) from None


class _Site:
    def __init__(self, lessons: Mapping[str, Lesson], listener: socket.socket, token: str) -> None:
        port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/{token}/"
        self._hosts = (f"127.0.0.1:{port}", f"localhost:{port}")
        self._lessons, self._listener, self._token = lessons, listener, token

    async def serve(self) -> None:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            response = await handler(request) if self._is_allowed(request) else _forbidden()
            response.headers.update(_HEADERS)
            return response

        app = web.Application(middlewares=[guard], client_max_size=_MAX_BODY_BYTES)
        app.router.add_get("/{token}/{file:[^/]*}", self._file)
        app.router.add_post("/{token}/{lesson}/{action}", self._action)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, self._listener).start()
        await asyncio.Event().wait()

    def _is_allowed(self, request: web.Request) -> bool:
        """Host stops DNS rebinding, Origin other pages, and the token whoever can forge both."""
        host = request.headers.get("Host")
        token = request.match_info.get("token", "")
        return (
            host in self._hosts
            and (request.method == "GET" or request.headers.get("Origin") == f"http://{host}")
            and token.isascii()
            and secrets.compare_digest(token, self._token)
        )

    async def _file(self, request: web.Request) -> web.Response:
        files = {path.name: path for path in _STATIC.iterdir() if path.suffix in _TYPES}
        path = files.get(request.match_info["file"] or "index.html")
        if not path:
            return _error(404, "the lab has no such file")
        return web.Response(
            body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8"
        )

    async def _action(self, request: web.Request) -> web.Response:
        lesson = self._lessons.get(request.match_info["lesson"])
        action = request.match_info["action"]
        if not lesson or not lesson.offers(action):
            return _error(404, "the lab has no such action")
        try:
            given = await request.json()
        except web.HTTPRequestEntityTooLarge:
            return _error(413, "that is too long for the lab")
        except (ValueError, LookupError, RecursionError):
            return _error(400, "the request is not JSON")
        try:
            state = await asyncio.wrap_future(in_background(lambda: lesson.perform(action, given)))
        except KeysweepError as error:
            return _error(400 if isinstance(error, RefusedError) else 502, str(error))
        return web.json_response(state)


def _forbidden() -> web.Response:
    return web.Response(status=403, text="Open the whole address that `keysweep lab` printed.\n")


def _error(status: int, reason: str) -> web.Response:
    return web.json_response({"error": reason}, status=status)
