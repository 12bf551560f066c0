"""The result of `guard`. Names and rules are quoted where they are not plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from keysweep.engine.events import Counts, Status

Outcome = Literal["planned", "made", "failed", "unknown"]


@dataclass(frozen=True, kw_only=True)
class GuardUser:
    name: str
    enabled: bool
    active: bool  # enabled, or it may still have connections
    admin: bool  # it keeps the right to change ACLs
    selected: bool
    can_run: Mapping[str, str]  # each command, with the rule that allows it
    can_grant: Mapping[str, str]
    open: bool


@dataclass(frozen=True, kw_only=True)
class AclChange:
    user: str
    rules: str  # to add to the user's own
    command: str  # as typed at redis-cli's prompt
    revert: str
    outcome: Outcome = "planned"
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class GuardNode:
    address: str
    role: str | None = None  # None: it was not reached
    problem: str | None = None  # why its users are not known
    users: tuple[GuardUser, ...] = ()
    renamed: tuple[str, ...] = ()  # or removed, by rename-command
    calls: Mapping[str, int] | None = None  # since its start or CONFIG RESETSTAT
    rejected_calls: Mapping[str, int] | None = None
    changeable: bool = False  # as far as is known, this login may change its ACL
    changes: tuple[AclChange, ...] = ()
    rewrites_aof: bool = False  # applying sends BGREWRITEAOF
    needs_saving: bool = False  # it has changes, or its users may differ from those in its files
    save_with: str | None = None
    saved: bool | None = None  # None: there was nothing to save, or nothing was applied
    why_unsaved: str | None = None


@dataclass(frozen=True, kw_only=True)
class GuardResult(Counts):
    """The counts are of changes: one for each user on each node that needs one."""

    status: Status
    reason: str | None = None
    open: bool = False  # a selected user was seen to be open
    nodes: tuple[GuardNode, ...] = ()
    cancelled: bool = False
    notes: tuple[str, ...] = ()

    @property
    def closed(self) -> bool:
        """Every node was read, no selected user is open on any, and what was applied is saved."""
        return self.status == "complete" and not self.open
