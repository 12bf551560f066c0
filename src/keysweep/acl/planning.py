"""Decides which users of one node are open, and which edits would close them. No I/O.

A user is open if it can run KEYS or a flush command, or can grant itself those without being an
admin.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from keysweep.acl.reading import Acl
from keysweep.acl.report import AclChange, GuardUser
from keysweep.acl.rules import (
    FLUSHING,
    GRANTING,
    GUARDED,
    Edit,
    User,
    as_typed,
    closing_edit,
    shown,
)
from keysweep.spec import options as opt
from keysweep.spec.spelling import call, delete_all


@dataclass(frozen=True)
class UserChoice:
    users: frozenset[str]  # empty: all of them
    admins: frozenset[str]


@dataclass(frozen=True)
class Plan:
    acl: Acl
    choice: UserChoice
    current_user: str
    renamed: tuple[str, ...]

    @property
    def commands(self) -> list[str]:
        present = [command for command in GUARDED if command not in self.renamed]
        return [*present, *self.acl.slot_flushes]

    @property
    def needs_saving(self) -> bool:
        """Also true without edits, if an earlier run's changes may not have been saved."""
        return bool(self.commands) and (any(self.edits()) or not self.acl.save_state.is_as_loaded)

    @property
    def saves(self) -> bool:
        return self.needs_saving and not self.acl.save_state.why_unsavable

    @property
    def affects_aof_replay(self) -> bool:
        return any(self.needs_clean_aof(user) for user, _ in self.edits())

    def needs_clean_aof(self, user: User) -> bool:
        """Whether the edit of this user would make the server skip a flush in its AOF."""
        return bool(self.acl.aof and user.name == "default" and self._allowed(user, self._flushes))

    @property
    def rewrites_aof(self) -> bool:
        if not (self.acl.aof and self.acl.aof.may_hold_flush):
            return False
        # Somebody may have closed `default` at run time, and ACL SAVE would make that permanent.
        save_state = self.acl.save_state
        is_first_save = self.saves and not (save_state.is_as_loaded or save_state.was_saved)
        defaults = (user for user in self.acl.users if user.name == "default")
        is_closed = any(len(self._allowed(u, self._flushes)) < len(self._flushes) for u in defaults)
        return self.affects_aof_replay or (is_first_save and is_closed)

    @property
    def _flushes(self) -> list[str]:
        return [command for command in self.commands if command in FLUSHING]

    @property
    def is_changeable(self) -> bool:
        current = (user for user in self.acl.users if user.name == self.current_user)
        return any(user.allowed(GRANTING[:1], self.acl.categories) for user in current)

    def forbidden(self, user: User) -> list[str]:
        """No ACL rule brings a renamed command back, so with all renamed, granting is harmless."""
        may_grant = self._is_admin(user) or not self.commands
        return self.commands if may_grant else [*self.commands, *GRANTING]

    def edits(self) -> Iterator[tuple[User, Edit]]:
        """Includes disabled users, so that enabling one later is safe."""
        # The user that needs a clean AOF goes last, when nobody else can add a flush to it.
        for user in sorted(filter(self._is_selected, self.acl.users), key=self.needs_clean_aof):
            if edit := closing_edit(user, self.forbidden(user), self.acl.categories):
                yield user, edit

    def report_user(self, user: User) -> GuardUser:
        is_active = self.acl.is_active(user)
        return GuardUser(
            name=shown(user.name),
            enabled=user.is_enabled,
            active=is_active,
            admin=self._is_admin(user),
            selected=self._is_selected(user),
            can_run=self._allowed(user, self.commands),
            can_grant=self._allowed(user, GRANTING),
            open=is_active and bool(self._allowed(user, self.forbidden(user))),
        )

    def notes(self) -> Iterator[str]:
        for user, _ in self.edits():
            if user.name == self.current_user and "flushdb" in self._allowed(user, self._flushes):
                yield (
                    f"Without FLUSHDB, {shown(user.name)} cannot use {call('flush')}; "
                    f"{delete_all()} still works."
                )
        if self.rewrites_aof:
            yield (
                "This server skips a flush in its AOF at a restart if the user default may not "
                f"flush, and the flushed keys come back. So {opt.APPLY} runs BGREWRITEAOF first, "
                "on one node at a time, and waits for it."
            )
        for user in filter(self._is_admin, self.acl.users):
            is_anyone = user.is_enabled and not user.needs_password
            if is_anyone and self.commands and self._allowed(user, GRANTING):
                yield (
                    f"{shown(user.name)} has no password and can still change ACLs, so anyone can "
                    "undo the guard. To prevent that, run it as a separate admin user."
                )

    def _allowed(self, user: User, commands: Iterable[str]) -> dict[str, str]:
        found = user.allowed(commands, self.acl.categories)
        return {command: shown(rule) for command, rule in found.items()}

    def _is_admin(self, user: User) -> bool:
        return user.name == self.current_user or user.name in self.choice.admins

    def _is_selected(self, user: User) -> bool:
        return not self.choice.users or user.name in self.choice.users


def change_of(user: User, edit: Edit) -> AclChange:
    setuser = ("ACL", "SETUSER", user.name)
    return AclChange(
        user=shown(user.name),
        rules=" ".join(edit.rules),  # all ASCII; an ACL file takes no quotes round a selector
        command=as_typed([*setuser, *edit.rules]),
        revert=as_typed([*setuser, *edit.revert]),
    )
