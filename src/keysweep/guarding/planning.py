"""Judging what was read from a node: who is open, what would close them, what to beware of."""

from collections.abc import Iterator
from dataclasses import dataclass

from keysweep.guarding.reading import Acl
from keysweep.guarding.report import AclChange, GuardUser
from keysweep.guarding.rules import GRANTING, GUARDED, Edit, User, as_typed, closing_edit
from keysweep.keys.quoting import show, to_bytes


@dataclass(frozen=True)
class Wish:
    users: frozenset[str]  # empty: all of them
    admins: frozenset[str]


@dataclass(frozen=True)
class Plan:
    acl: Acl
    wish: Wish
    operator: str
    renamed: tuple[str, ...]

    @property
    def commands(self) -> list[str]:
        return [command for command in GUARDED if command not in self.renamed]

    @property
    def is_changeable(self) -> bool:
        operators = (user for user in self.acl.users if user.name == self.operator)
        return any(user.allowed(GRANTING[:1], self.acl.categories) for user in operators)

    def forbidden(self, user: User) -> list[str]:
        """No ACL rule brings a renamed command back, so with all renamed, granting is harmless."""
        may_grant = self._is_admin(user) or not self.commands
        return self.commands if may_grant else [*self.commands, *GRANTING]

    def edits(self) -> Iterator[tuple[User, Edit]]:
        """Disabled users too, so that enabling one opens nothing."""
        for user in filter(self._is_selected, self.acl.users):
            if edit := closing_edit(user, self.forbidden(user), self.acl.categories):
                yield user, edit

    def verdict(self, user: User) -> GuardUser:
        is_active = self.acl.is_active(user)
        return GuardUser(
            name=shown(user.name),
            enabled=user.is_enabled,
            active=is_active,
            admin=self._is_admin(user),
            selected=self._is_selected(user),
            can_run=self._allowed(user, self.commands),
            can_grant=self._allowed(user, list(GRANTING)),
            open=is_active and bool(self._allowed(user, self.forbidden(user))),
        )

    def notes(self) -> Iterator[str]:
        for user, _ in self.edits():
            flushes = self._allowed(user, [name for name in self.commands if name != "keys"])
            if user.name == self.operator and "flushdb" in flushes:
                yield (
                    f"Without FLUSHDB, {shown(user.name)} cannot use `keysweep flush`; "
                    "`keysweep delete --all` still works."
                )
            if user.name == "default" and flushes and self.acl.has_aof:
                yield (
                    "Some servers replay the AOF with the rights of the user default. A flush that "
                    "was made in a transaction or script is then skipped at a restart, and its "
                    "keys come back. If one may be in the AOF, run BGREWRITEAOF."
                )
        for user in filter(self._is_admin, self.acl.users):
            is_anyone = user.is_enabled and not user.needs_password
            if is_anyone and self.commands and self._allowed(user, list(GRANTING)):
                yield (
                    f"{shown(user.name)} keeps the power to grant and has no password, so the "
                    "guards stop accidents only. Log in as a separate admin user to close that too."
                )

    def _allowed(self, user: User, commands: list[str]) -> dict[str, str]:
        found = user.allowed(commands, self.acl.categories)
        return {command: shown(rule) for command, rule in found.items()}

    def _is_admin(self, user: User) -> bool:
        return user.name == self.operator or user.name in self.wish.admins

    def _is_selected(self, user: User) -> bool:
        return not self.wish.users or user.name in self.wish.users


def change_of(user: User, edit: Edit) -> AclChange:
    setuser = ("ACL", "SETUSER", user.name)
    return AclChange(
        user=shown(user.name),
        rules=as_typed(edit.rules),
        command=as_typed([*setuser, *edit.rules]),
        revert=as_typed([*setuser, *edit.revert]),
    )


def shown(text: str) -> str:
    return show(to_bytes(text))
