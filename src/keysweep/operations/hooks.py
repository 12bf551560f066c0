"""How a caller follows and steers a command."""

import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass

from keysweep.engine.events import OnProgress
from keysweep.engine.steering import Steering
from keysweep.errors import RefusedError
from keysweep.preview.report import Preview


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """Callbacks are made on the caller's own thread."""

    on_preview: Callable[[Preview], None] | None = None
    confirm: Callable[[Preview], bool] | None = None  # anything but True refuses the run
    on_progress: OnProgress | None = None
    cancel: threading.Event | None = None  # set it, from any thread, to stop within a batch
    steering: Steering | None = None
    # Keep a record and a checkpoint from the start, and refuse a second copy of the same run, as
    # the command line does. Otherwise a call writes these files only once it has lasted a second.
    record: bool = False

    def __post_init__(self) -> None:
        require_flags(record=self.record)
        for name in ("on_preview", "confirm", "on_progress"):
            if (hook := getattr(self, name)) is not None and not callable(hook):
                raise RefusedError(f"{name} must be a function, or None")
        if self.cancel is not None and not hasattr(self.cancel, "is_set"):
            raise RefusedError("cancel must be an Event, or None")
        require_instance("steering", self.steering, Steering)

    def require_only(self, *usable: str) -> None:
        """A hook that is never called would leave its caller waiting, or feeling safe."""
        for name, hook in vars(self).items():
            if hook is not None and hook is not False and name not in usable:
                raise RefusedError(
                    f"this call has no use for the hook {name}; "
                    f"give it Hooks with only {', '.join(usable)}"
                )


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):  # the text "false" would count as true
            raise RefusedError(f"{name} must be True or False")


def require_instance(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise RefusedError(
            f"{name} must be a {kind.__name__}, not a value of type {type(value).__name__}"
        )


def require_consent(answer: object) -> None:
    """Only True is consent. A coroutine, or the text "no", is truthy too."""
    if answer is True:
        return
    if inspect.iscoroutine(answer):
        answer.close()
        raise RefusedError(
            "confirm is an async function, and keysweep cannot await it; nothing was changed. "
            "Pass an ordinary function that returns True or False"
        )
    if answer:
        raise RefusedError(
            f"confirm returned a value of type {type(answer).__name__}, and only True is consent; "
            "nothing was changed"
        )
    raise RefusedError("not confirmed; nothing was changed")
