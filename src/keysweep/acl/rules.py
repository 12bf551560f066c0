"""What ACL rules allow, and which further rules would forbid it. No I/O.

Commands are named as ACLs name them: `keys`, `acl|setuser`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from keysweep.text import show, to_bytes

GUARDED = ("keys", "flushdb", "flushall")
# Only some servers have these, and an ACL rule that names an unknown command is an error.
SLOT_FLUSHES = ("cluster|flushslot", "trimslots", "sflush")
FLUSHING = ("flushdb", "flushall", *SLOT_FLUSHES)
GRANTING = ("acl|setuser", "acl|load")

Categories = Mapping[str, Collection[str]]  # the commands in each, as ACL CAT lists them
Rules = tuple[str, ...]

# Redis 6.2 can forbid no single subcommand, only all of them and then allow some again.
_OTHER_ACL_SUBCOMMANDS = (
    *("cat", "deluser", "genpass", "getuser", "help"),
    *("list", "log", "save", "users", "whoami"),
)


@dataclass(frozen=True)
class Selector:
    commands: Rules  # they begin with +@all or -@all, so they replace whatever came before
    patterns: Rules = ()  # keys, channels and databases

    def allows(self, command: str, categories: Categories) -> str | None:
        """The rule that lets the command run, with some arguments at least."""
        names = {command, command.partition("|")[0]}
        allowing = None
        for rule in self.commands:
            sign, subject = rule[0], rule[1:].lower()
            members = categories.get(subject[1:], ()) if subject.startswith("@") else [subject]
            if subject == "@all" or any(name in members for name in names):
                allowing = rule if sign == "+" else None
            elif sign == "+" and subject.startswith(f"{command}|"):  # a first argument
                allowing = allowing or rule
        return allowing

    def forbidding(self, commands: Iterable[str], categories: Categories) -> Rules:
        """The rules to add, so that these commands are lost and no others."""
        lost = [command for command in commands if self.allows(command, categories)]
        if any(GRANTING[0] in members for members in categories.values()):
            return tuple(f"-{command}" for command in lost)
        rules = [f"-{name}" for name in dict.fromkeys(c.partition("|")[0] for c in lost)]
        if "-acl" in rules:
            others = (f"acl|{name}" for name in _OTHER_ACL_SUBCOMMANDS)
            rules += [f"+{other}" for other in others if self.allows(other, categories)]
        return tuple(rules)

    def __str__(self) -> str:
        return f"({as_typed([*self.patterns, *self.commands])})"


@dataclass(frozen=True)
class User:
    """It holds no password and no hash."""

    name: str
    root: Selector
    selectors: tuple[Selector, ...] = ()
    is_enabled: bool = True
    needs_password: bool = True

    @property
    def fits_acl_file(self) -> bool:
        """ACL SAVE quotes nothing. The server then drops such a selector, or does not start."""
        rules = [rule for each in (self.root, *self.selectors) for rule in each.commands]
        in_selectors = [
            word for each in self.selectors for word in (*each.patterns, *each.commands)
        ]
        is_split = not all(rule.startswith(("+", "-")) for rule in rules)
        return not (is_split or any(re.search(r"""["']|\)\Z""", word) for word in in_selectors))

    def allowed(self, commands: Iterable[str], categories: Categories) -> dict[str, str]:
        """Those that the user may run, each with its rule: in brackets, if a selector's."""
        found = {}
        for command in commands:
            for selector in (self.root, *self.selectors):
                if rule := selector.allows(command, categories):
                    found[command] = rule if selector is self.root else f"({rule})"
                    break
        return found


@dataclass(frozen=True)
class Edit:
    """Arguments for ACL SETUSER. Neither list touches a password or the user's own keys."""

    rules: Rules
    revert: Rules


def closing_edit(user: User, commands: Collection[str], categories: Categories) -> Edit | None:
    rules = user.root.forbidding(commands, categories)
    revert = user.root.commands if rules else ()
    narrowed = tuple(
        replace(selector, commands=selector.commands + selector.forbidding(commands, categories))
        for selector in user.selectors
    )
    if narrowed != user.selectors:  # a selector cannot be edited, only all of them replaced
        rules += ("clearselectors", *map(str, narrowed))
        revert += ("clearselectors", *map(str, user.selectors))
    return Edit(rules, revert) if rules else None


def shown(text: str) -> str:
    return show(to_bytes(text))


def as_typed(words: Iterable[str]) -> str:
    """One line that redis-cli's prompt, and the server in a selector, split into these words."""
    return " ".join(
        # The space makes `show` quote it.
        word if re.fullmatch(r"[!#-&(-~]+", word) else '"' + show(b" " + to_bytes(word))[2:]
        for word in words
    )
