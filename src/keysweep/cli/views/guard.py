"""What `guard` found, plans and did. Nodes with the same lines are shown together."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from keysweep import units
from keysweep.acl.report import AclChange, GuardNode, GuardResult, GuardUser
from keysweep.acl.rules import GUARDED
from keysweep.cli.views import terminal


def show_report(result: GuardResult) -> None:
    _findings(terminal.out, result)
    _section(terminal.out, "Changes that --apply would make on", result, _planned)
    _by_hand(terminal.out, result)
    _verdict(result)


def show_plan(plan: GuardResult) -> None:
    """The undo commands are printed before the change, so that not even a kill can lose them."""
    _findings(terminal.err, plan)
    _section(terminal.err, "Changes to make on", plan, _commands)
    _section(terminal.err, "Commands that would undo them on", plan, _reverts)
    terminal.err.print()
    for note in plan.notes:
        terminal.note(note)
    if any(node.needs_saving and node.save_with for node in plan.nodes):
        terminal.note(
            "ACL SAVE replaces the ACL file with the users that the server has now, also those "
            "made or changed at run time. Edits to the file that were never loaded are lost."
        )


def show_outcome(result: GuardResult) -> None:
    _section(terminal.out, "On", result, _outcomes)
    _section(terminal.out, "To revert, in redis-cli on", result, _reverts_of_made)
    _section(terminal.out, "To keep it closed through a restart of", result, _to_add)
    _by_hand(terminal.out, result)
    _verdict(result)


def show_notes(result: GuardResult) -> None:
    """It goes to stderr, with --json too."""
    for note in result.notes:
        terminal.note(note)
    if unsaved := [node.address for node in result.nodes if node.saved is False and node.changes]:
        terminal.hint(
            f"A restart of {', '.join(unsaved)} would lose these changes. "
            "Add the rules wherever its users are defined."
        )
    if result.reason:
        terminal.error(result.reason)


def _section(
    console: Console, title: str, result: GuardResult, lines_of: Callable[[GuardNode], list[str]]
) -> None:
    groups = defaultdict(list)
    for node in result.nodes:
        if lines := tuple(lines_of(node)):
            groups[lines].append(f"{node.address} ({node.role})" if node.role else node.address)
    for lines, places in groups.items():
        console.print(Text(f"\n{title} {', '.join(places)}", "bold"))
        console.print("\n".join(f"  {line}" for line in lines))


def _findings(console: Console, result: GuardResult) -> None:
    _section(console, "Users of", result, _users)
    _section(console, "Calls since the statistics were last reset on", result, _calls)
    if result.matched and any(any((node.calls or {}).values()) for node in result.nodes):
        console.print(
            "\nFind the caller first: some cache helpers, such as Django's cache.clear(), "
            "fail without these."
        )


def _users(node: GuardNode) -> list[str]:
    if node.problem:
        return [f"not known: {node.problem}"]
    rows = [["user", *map(str.upper, GUARDED), "grant back", ""]]
    for user in node.users:
        cells = ["renamed" if c in node.renamed else user.can_run.get(c, "no") for c in GUARDED]
        granting = " ".join(dict.fromkeys(user.can_grant.values()))
        rows.append([user.name, *cells, granting or "no", _status(user)])
    return list(terminal.in_columns(rows))


def _status(user: GuardUser) -> str:
    words = ["OPEN" if user.open else "closed"]
    for command, rule in user.can_run.items():
        if command not in GUARDED:
            words.append(f"can run {_as_sent(command)} by {rule}")
    if user.admin and user.can_grant:
        words.append("admin")
    if not user.enabled:
        words.append("disabled, but may be connected" if user.active else "disabled")
    if not user.selected:
        words.append("not selected")
    return ", ".join(words)


def _calls(node: GuardNode) -> list[str]:
    if node.calls is None:
        return ["not known: INFO does not count them"] if node.role else []
    counts = []
    for command, calls in node.calls.items():
        rejected = (node.rejected_calls or {}).get(command)
        counts.append(
            f"{_as_sent(command)} {calls:,}" + (f" ({rejected:,} rejected)" if rejected else "")
        )
    return [", ".join(counts)]


def _as_sent(command: str) -> str:
    return command.upper().replace("|", " ")


def _planned(node: GuardNode) -> list[str]:
    return _commands(node) if node.changes else []


def _commands(node: GuardNode) -> list[str]:
    lines = [change.command for change in node.changes]
    if node.rewrites_aof:
        is_for_default = node.changes and node.changes[-1].user == "default"
        at = len(lines) - 1 if is_for_default else len(lines)
        lines.insert(at, "BGREWRITEAOF")
    if node.needs_saving and node.save_with:
        return [*lines, node.save_with]
    return [*lines, "(they cannot be saved: a restart would lose them)"] if lines else []


def _to_add(node: GuardNode) -> list[str]:
    if node.saved is not False:
        return []
    made = _made(node)
    lines = [
        "Add these rules at the end of each user's `user` line, in its ACL file or config file:"
        if made
        else "Its users may have been changed since it started, and keysweep cannot read its files."
    ]
    lines += [f"  {change.user}: {change.rules}" for change in made]
    return [
        *lines,
        "The file needs a line for each user. ACL LIST prints them whole, with password hashes.",
        "A `user default` line overrides requirepass, so it must hold that password itself.",
    ]


def _made(node: GuardNode) -> tuple[AclChange, ...]:
    return tuple(change for change in node.changes if change.outcome in ("made", "unknown"))


def _reverts(node: GuardNode) -> list[str]:
    lines = [change.revert for change in node.changes]
    if lines and node.save_with and node.saved is not False:
        lines.append(node.save_with)
    return lines


def _reverts_of_made(node: GuardNode) -> list[str]:
    return _reverts(replace(node, changes=_made(node)))


def _outcomes(node: GuardNode) -> list[str]:
    words = {
        "made": "changed and verified",
        "planned": "not changed",
        "failed": "not changed",
        "unknown": "perhaps changed",
    }
    lines = [
        f"{change.user}: {words[change.outcome]}"
        + (f" ({change.problem})" if change.problem else "")
        for change in node.changes
    ]
    if node.saved is not None:
        lines.append(
            f"saved with {node.save_with}" if node.saved else f"NOT SAVED: {node.why_unsaved}"
        )
    return lines


def _by_hand(console: Console, result: GuardResult) -> None:
    def lines_of(node: GuardNode) -> list[str]:
        commands = [command for command in GUARDED if command not in node.renamed]
        rules = [f"{change.user}: {change.rules}" for change in node.changes]
        if node.role and node.problem and commands:
            rules = ["every user: " + " ".join(f"-{command}" for command in commands)]
        if node.changeable or not rules:
            return []
        return [
            "Add these rules after a user's own, in the provider's console or on its `user` line:",
            *(f"  {line}" for line in rules),
            "Or put these lines in the config of every node, and restart. Where there is an AOF,",
            "run BGREWRITEAOF before either: a flush in it could no longer be replayed.",
            *(f'  rename-command {command.upper()} ""' for command in commands),
        ]

    _section(console, "keysweep cannot change the ACL of", result, lines_of)


def _verdict(result: GuardResult) -> None:
    users = [user for node in result.nodes for user in node.users]
    selected = {user.name for user in users if user.open and user.selected}
    others = {user.name for user in users if user.open and not user.selected}
    admins = sorted({user.name for user in users if user.admin and user.can_grant})
    if selected:
        count = units.keys(len(selected), "user")
        text = f"Open: {count} can run KEYS or a flush command, or grant them back."
    elif any(node.saved is False for node in result.nodes):
        text = "Not saved: a restart may open it again."
    elif not result.closed:
        text = "Not known to be closed."
    elif others:
        count = units.keys(len(others), "other user")
        text = f"Closed for the selected users, and still open for {count}."
    else:
        names = " by these names" if any(node.renamed for node in result.nodes) else ""
        text = f"Closed: nobody can run KEYS, FLUSHDB or FLUSHALL{names}."
        if admins:
            text += f" Admins who can change ACLs: {', '.join(admins)}."
    unsure = [node.address for node in result.nodes if node.needs_saving and not node.saved]
    if result.closed and unsure:
        text = text.replace("Closed", "Closed now", 1) + (
            f"\nWhether that lasts through a restart of {', '.join(unsure)} is not known: its "
            "users may have been changed since it started. --apply saves them, or exits 3."
        )
    terminal.out.print(Text(f"\n{text}", "bold green" if result.closed else "bold red"))
