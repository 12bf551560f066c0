"""keysweep's calls for asyncio: `await keysweep.aio.delete(client, "session:*")`.

Each runs the blocking call of the same name on a thread of its own, and takes its arguments. The
hooks run in the task that awaits it. A call that is cancelled waits until the run has stopped.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Sequence,
)
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, closing, suppress
from contextvars import copy_context
from dataclasses import dataclass, fields, replace
from functools import partial, update_wrapper
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import keysweep
from keysweep import FailedError, Pace, Preview, Progress, Result
from keysweep.client.access import AnyTarget, access_through
from keysweep.client.parallel import in_background
from keysweep.client_libraries import AsyncClient, is_async, settled
from keysweep.engine.control import StoppedError, StopReason
from keysweep.operations.scan import Page

P = ParamSpec("P")
R = TypeVar("R")

AsyncTarget = AnyTarget | AsyncClient | Sequence[AnyTarget | AsyncClient] | None


@dataclass(frozen=True, kw_only=True)
class Hooks(keysweep.Hooks):
    """Each callback may be async. `cancel` ends the run with a result, and not with an error."""

    on_preview: Callable[[Preview], Awaitable[None] | None] | None = None  # type: ignore[assignment]
    confirm: Callable[[Preview], Awaitable[bool] | bool] | None = None  # type: ignore[assignment]
    on_progress: Callable[[Progress], Awaitable[None] | None] | None = None  # type: ignore[assignment]
    cancel: asyncio.Event | threading.Event | None = None  # type: ignore[assignment]


class _Stop(threading.Event):
    """Counts as set when the caller's event is. Theirs is never set: other calls may share it."""

    theirs: threading.Event | None = None

    def is_set(self) -> bool:
        return super().is_set() or bool(self.theirs and self.theirs.is_set())


@dataclass(frozen=True)
class _Request:
    """From the thread to the task: call this hook with the value, or with no hook, take it."""

    hook: Callable[[Any], Any] | None
    value: Any
    answer: Future[Any]


class _Call:
    """One blocking call on its thread, and the requests that it sends to the task."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task = asyncio.current_task()
        self._cancellations = self._task.cancelling() if self._task else 0
        self._stop = _Stop()
        self._requests: asyncio.Queue[_Request | None] = asyncio.Queue()  # None: it has ended
        self._unanswered: _Request | None = None
        self._has_ended = False

    def arguments(self, operation: Callable[..., object], given: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments, with hooks that run in the task, and with our way to stop."""
        if "cancel" in inspect.signature(operation).parameters:  # `guard` takes them one by one
            return given | self._bridged(given)
        hooks = given.get("hooks") or Hooks()
        each = {field.name: getattr(hooks, field.name) for field in fields(hooks)}
        return given | {"hooks": replace(hooks, **self._bridged(each))}

    def _bridged(self, hooks: dict[str, Any]) -> dict[str, Any]:
        self._stop.theirs = hooks.get("cancel")
        callbacks = {
            name: partial(self.ask, hook)
            for name, hook in hooks.items()
            if hook is not None and (name == "confirm" or name.startswith("on_"))
        }
        return {**callbacks, "cancel": self._stop}

    def ask(self, hook: Callable[[Any], Any] | None, value: object) -> Any:
        """On the thread. Waits for the task, so a slow reader holds up a scan."""
        request = _Request(hook, value, Future())
        self._loop.call_soon_threadsafe(self._requests.put_nowait, request)
        return request.answer.result()

    @asynccontextmanager
    async def running(self, work: Callable[[], R]) -> AsyncIterator[Future[R]]:
        """However the block is left, the thread has ended by then."""
        self._raise_if_cancelled()
        thread = in_background(partial(copy_context().run, work))
        thread.add_done_callback(self._report_end)
        try:
            yield thread
        finally:
            self._stop.set()
            await self._wait_for_end()

    def _raise_if_cancelled(self) -> None:
        """An asyncio client can swallow a cancellation, in our check of it or in a hook."""
        task = self._task
        if task and task is asyncio.current_task() and task.cancelling() > self._cancellations:
            raise asyncio.CancelledError

    def _report_end(self, _: object) -> None:
        with suppress(RuntimeError):  # the loop was closed without cancelling its tasks
            self._loop.call_soon_threadsafe(self._requests.put_nowait, None)

    async def serve(self) -> Any:
        """Run hooks until the thread hands over a value. None once it has ended."""
        while request := await self._next_request():
            if request.hook is None:
                request.answer.set_result(None)
                return request.value
            try:
                answer = await settled(request.hook(request.value))
                self._raise_if_cancelled()
                request.answer.set_result(answer)
            except Exception as error:  # it unwinds the run, as a blocking caller's hook does
                request.answer.set_exception(error)
        return None

    async def _next_request(self) -> _Request | None:
        self._unanswered = await self._requests.get()
        self._has_ended = self._unanswered is None
        return self._unanswered

    async def _wait_for_end(self) -> None:
        """A second cancellation waits too: leaving early would let the run go on unseen."""
        cancellation = None
        while not self._has_ended:
            if self._unanswered and not self._unanswered.answer.done():
                self._unanswered.answer.set_result(None)  # for `confirm`, that means no
            try:
                await self._next_request()
            except asyncio.CancelledError as error:
                cancellation = error
        if cancellation:
            raise cancellation


async def _for_a_thread(target: Any, pace: object) -> Any:
    """An asyncio client works only on its event loop, so it is checked and copied here."""
    if isinstance(target, list | tuple):
        return [await _for_a_thread(each, pace) for each in target]
    pace, began_at = pace if isinstance(pace, Pace) else None, time.monotonic()
    try:
        return await access_through(target, pace) if is_async(target) else target
    except FailedError:
        if pace and pace.max_time and time.monotonic() - began_at > pace.max_time * 0.99:
            return StoppedError(StopReason.MAX_TIME)  # the call makes a result of it
        raise


class Scan:
    """A listing, for `async for`. Nothing is sent until it is read, and each reading scans anew."""

    def __init__(self, start: Callable[[_Call], Awaitable[keysweep.Scan]]) -> None:
        self.result: Result | None = None  # of the last reading that ran to its end
        self._start = start

    async def __aiter__(self) -> AsyncGenerator[bytes, None]:
        """Each selected key once. It raises if the scan ends early, unless the caller ended it."""

        def pages_or_error(scan: keysweep.Scan) -> Generator[list[bytes], None, None]:
            yield from scan.pages()
            scan.raise_if_ended_early()

        async with aclosing(self._read(pages_or_error)) as pages:
            async for page in pages:
                for key in page:
                    yield key

    def pages(self) -> AsyncGenerator[list[bytes], None]:
        """The keys in lists, as they arrive. Afterwards `result` says whether that was all."""
        return self._read(lambda scan: scan.pages())

    def pages_by_database(self) -> AsyncGenerator[Page, None]:
        """The same, each with the `target` and `db` that it is from."""
        return self._read(lambda scan: scan.pages_by_database())

    async def count(self) -> Result:
        """Scan without keeping the keys; their number is the result's `matched`."""
        async for _ in self.pages():
            pass
        assert self.result is not None
        return self.result

    async def _read(
        self, pages_of: Callable[[keysweep.Scan], Generator[R, None, None]]
    ) -> AsyncGenerator[R, None]:
        self.result, call = None, _Call()
        scan = await self._start(call)

        def hand_over_pages() -> None:
            with closing(pages_of(scan)) as pages:
                for page in pages:
                    call.ask(None, page)

        async with call.running(hand_over_pages) as thread:
            while (page := await call.serve()) is not None:
                yield page
        self.result = scan.result
        thread.result()


def _awaited(
    operation: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[AsyncTarget, P], Coroutine[Any, Any, R]]:
    async def awaited(target: AsyncTarget, *arguments: Any, **options: Any) -> R:
        call = _Call()
        options = call.arguments(operation, options)
        copied = await _for_a_thread(target, options.get("pace"))
        work = partial(operation, copied, *arguments, **options)
        async with call.running(work) as thread:
            await call.serve()
        return thread.result()

    return cast(Callable[..., Any], update_wrapper(awaited, operation))


def _iterated(
    operation: Callable[Concatenate[Any, P], keysweep.Scan],
) -> Callable[Concatenate[AsyncTarget, P], Scan]:
    def iterated(target: AsyncTarget, *arguments: Any, **options: Any) -> Scan:
        async def start(call: _Call) -> keysweep.Scan:
            bridged = call.arguments(operation, options)
            copied = await _for_a_thread(target, options.get("pace"))
            return operation(copied, *arguments, **bridged)

        return Scan(start)

    return cast(Callable[..., Any], update_wrapper(iterated, operation))


apply = _awaited(keysweep.apply)
audit = _awaited(keysweep.audit)
backup = _awaited(keysweep.backup)
check = _awaited(keysweep.check)
delete = _awaited(keysweep.delete)
delete_members = _awaited(keysweep.delete_members)
enforce = _awaited(keysweep.enforce)
expire = _awaited(keysweep.expire)
flush = _awaited(keysweep.flush)
guard = _awaited(keysweep.guard)
members = _iterated(keysweep.members)
persist = _awaited(keysweep.persist)
rename = _awaited(keysweep.rename)
restore = _awaited(keysweep.restore)
scan = _iterated(keysweep.scan)
trim = _awaited(keysweep.trim)
