"""The arguments that the public calls have in common."""

import re
from dataclasses import dataclass
from typing import Self, TypedDict

from keysweep.client.urls import mask_passwords
from keysweep.errors import RefusedError
from keysweep.operations.hooks import Hooks, require_flags, require_instance
from keysweep.pace.settings import Pace
from keysweep.storage.files import FilePath
from keysweep.storage.plan_file import PlanFile

MAX_NOTE_LENGTH = 10_000


class RunOptions(TypedDict, total=False):
    pace: Pace | None
    hooks: Hooks | None
    metrics_file: FilePath | None


class ChangeOptions(RunOptions, total=False):
    dry_run: bool
    resume: bool
    policy: FilePath | None
    plan: FilePath | None
    max_matches: int | None
    note: str | None
    missing_ok: bool
    trust_idle_time: bool


@dataclass(frozen=True, kw_only=True)
class Mode:
    """The same options, with their defaults."""

    pace: Pace | None = None
    hooks: Hooks | None = None
    metrics_file: FilePath | None = None
    dry_run: bool = False
    resume: bool = False
    policy: FilePath | None = None
    plan: FilePath | None = None
    max_matches: int | None = None
    note: str | None = None
    missing_ok: bool = False
    trust_idle_time: bool = False
    applied: PlanFile | None = None  # by `apply`

    @classmethod
    def for_looking(cls, options: RunOptions) -> Self:
        """For a call that changes nothing. Only a type checker holds `**options` to its type."""
        if unknown := sorted(options.keys() - RunOptions.__optional_keys__):
            raise TypeError(f"this call only looks at keys, and takes no argument {unknown[0]!r}")
        mode = cls(**options)
        if mode.hooks:
            mode.hooks.require_only("on_progress", "cancel", "steering")
        return mode

    def __post_init__(self) -> None:
        flags = ("dry_run", "resume", "missing_ok", "trust_idle_time")
        require_flags(**{name: getattr(self, name) for name in flags})
        for name, kind in (("pace", Pace), ("hooks", Hooks), ("applied", PlanFile)):
            require_instance(name, getattr(self, name), kind)
        if self.max_matches is not None and (
            type(self.max_matches) is not int or self.max_matches < 0
        ):
            raise RefusedError("--max-matches must be a whole number, 0 or more")
        if self.note is not None and (
            not isinstance(self.note, str) or len(self.note) > MAX_NOTE_LENGTH
        ):
            raise RefusedError(f"--note takes text of at most {MAX_NOTE_LENGTH:,} characters")
        if self.note:  # a pasted command may hold a password
            text = self.note.encode(errors="replace").decode()
            vars(self)["note"] = re.sub(r"\S+", lambda word: mask_passwords(word[0]), text)
        if self.plan is not None and self.resume:
            raise RefusedError("--resume does not go into a plan; give it to `keysweep apply`")
        if self.plan is not None and self.dry_run:
            raise RefusedError("--plan changes nothing either, so leave out --dry-run")

    @property
    def waivers(self) -> dict[str, bool]:
        """The refusals that the user has turned off. Plans and records keep them."""
        return {name: True for name in ("missing_ok", "trust_idle_time") if getattr(self, name)}

    @property
    def changes_nothing(self) -> bool:
        return self.dry_run or self.plan is not None
