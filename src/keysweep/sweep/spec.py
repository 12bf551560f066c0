"""What a call has been asked to do."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar

from keysweep.client.access import AnyTarget
from keysweep.client.target import Target
from keysweep.engine.control import Steering
from keysweep.engine.events import OnProgress
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection, as_selection
from keysweep.pace.settings import USUAL_PACE, Pace
from keysweep.preview.estimate import Preview
from keysweep.spec import options as opt
from keysweep.spec.kinds import Arguments, FilePath, Option
from keysweep.storage.targets_file import read_targets_file

if TYPE_CHECKING:
    from keysweep.sweep.operation import Operation
    from keysweep.sweep.plan_file import Plan

T = TypeVar("T")
Targets = AnyTarget | Sequence[AnyTarget] | None  # None goes with `targets` or `snapshot`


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
        if not isinstance(self.record, bool):
            raise RefusedError("record must be True or False")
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


class CommonOptions(TypedDict, total=False):
    pace: Pace | None
    hooks: Hooks | None
    metrics_file: FilePath | None
    pushgateway: str | None


class RunOptions(CommonOptions, total=False):
    """Of a call that changes no key."""

    snapshot: FilePath | Sequence[FilePath]
    server: FilePath | None
    db: int | None


class ChangeOptions(CommonOptions, total=False):
    dry_run: bool
    resume: bool
    policy: FilePath | None
    plan: FilePath | None
    max_matches: int | None
    note: str | None


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The command line, a library call and a plan each make one. `spec[opt.RESUME]` reads it."""

    operation: "type[Operation]"
    target: Targets
    selection: Selection
    arguments: Arguments
    pace: Pace
    hooks: Hooks
    applied: "Plan | None" = None

    @classmethod
    def of(cls, operation: "type[Operation]", call: Mapping[str, Any]) -> Self:
        """From a public call's own arguments, as `locals()` has them on its first line."""
        given = {**call, **call.get("options", {})}
        given.pop("options", None)
        target, pace, hooks = (given.pop(name, None) for name in ("target", "pace", "hooks"))
        selection = as_selection(
            given.pop("selection") if operation.selects else Selection(all=True)
        )
        if opt.ALL_DBS in operation.options:
            target = given_targets(target, given.pop("targets", None))
        elif isinstance(target, list | tuple):
            raise RefusedError("this call works on one database, so give one target and no list")
        require_instance("pace", pace, Pace)
        require_instance("hooks", hooks, Hooks)
        if hooks and not operation.writes:
            hooks.require_only("on_progress", "cancel", "steering")
        require_selects(operation, selection)
        options = (*operation.options, *operation.shared_options)
        if given.get("snapshot") and opt.SNAPSHOT not in options:
            raise opt.SNAPSHOT.refusal(opt.ONLY_FOR_READING)
        for option in () if given.get("snapshot") else opt.OF_SNAPSHOT[1:]:
            if option in options and given.get(option.name) is not None:
                raise option.refusal(f"goes with {opt.SNAPSHOT}; add that, or leave it out")
        return cls(
            operation=operation,
            target=target,
            selection=selection,
            arguments=Arguments(options, given, f"{operation.name}()"),
            pace=pace or USUAL_PACE,
            hooks=hooks or _NO_HOOKS,
        )

    def __getitem__(self, option: Option[T]) -> T:
        value: T = self.arguments.values.get(option, option.default)
        return value

    @property
    def changes_nothing(self) -> bool:
        """Although it is a change."""
        return self[opt.DRY_RUN] or self[opt.PLAN] is not None

    @property
    def kept(self) -> list[tuple[Option[Any], Any]]:
        """The arguments that say what the work is. A plan and a record hold them."""
        kept = (*self.operation.options, opt.POLICY)
        return [(option, value) for option, value in self.arguments if option in kept]


def require_selects(operation: "type[Operation]", selection: Selection) -> None:
    for option, _ in selection.arguments:
        if operation.selects and option not in operation.selects:
            usable = ", ".join(str(each) for each in operation.selects if each is not opt.ALL)
            raise RefusedError(f"this takes no {option}, and selects by name only: {usable}")


def given_targets(target: Targets, file: FilePath | None) -> Targets:
    if file is None:
        return target
    if target is not None:
        raise RefusedError(f"{opt.TARGETS} names the servers, so give None as the target")
    return read_targets_file(file, Target.from_url)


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


_NO_HOOKS = Hooks()
