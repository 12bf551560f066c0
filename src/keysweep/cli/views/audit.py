"""An audit on the terminal: the tree, what has grown, the findings, and last the answer."""

import heapq
import textwrap
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from rich.cells import cell_len
from rich.text import Text

from keysweep import Audit, ShapeReport, units
from keysweep.analysis import formatting
from keysweep.cli.views.findings import show_findings, subject
from keysweep.cli.views.terminal import cut, err, note, out, row, server_lines, table

_MAX_ROWS = 40
_TERMINAL_ROWS = 20
_MAX_OF_A_KIND = 3
_MAX_PREFIXES = 5
_MAX_TO_DO = 3
_LABEL_WIDTH = 10
_WORTH_A_LINE = 0.1  # the share of a shape whose details are shown even if they need their own
_MAX_GROWTH = 15
_PIPE_WIDTH = 200
_NAMED_KEY_BYTES = 100_000  # smaller ones are not worth the line


def show_audits(audit: Audit) -> tuple[str, ...]:
    """With several databases: a row for each, and then the report and notes of each.

    Returns the notes that are still to be shown.
    """
    if not audit.parts:
        _show_audit(audit)
        return audit.notes
    shown = set()
    heads = ["server", "db", "keys", "memory", "findings", "status"]
    table(out, [heads, *map(formatting.summary, audit.parts)], 0, right=range(1, 5))
    for part in audit.parts:
        if part.tree and part.status != "failed":
            out.print()
            _show_audit(part)
            for text in audit.notes:
                if text.startswith(about(part)):
                    note(text)
                    shown.add(text)
    return tuple(text for text in audit.notes if text not in shown)


def about(part: Audit) -> str:
    """How a note starts that is about just this database."""
    return f"db {part.db} of {part.target}: "


def _show_audit(audit: Audit) -> None:
    if audit.tree is None or audit.status == "failed":
        return
    row(out, "Server", server_lines(list(map(formatting.server, audit.servers))))
    row(out, "Audit", Text.assemble((audit.selection, "bold"), f" in {formatting.database(audit)}"))
    row(out, "", formatting.accuracy(audit).replace(". A", ".\nA"))
    if audit.unjudged:
        row(out, "", formatting.unjudged(audit))
    if audit.other_databases:
        row(out, "", formatting.other_databases(audit))
    if audit.tree.keys:
        _show_tree(audit.tree, has_sizes=audit.has_sizes)
        out.prose(Text(formatting.never_expiring(audit)))
    else:
        out.print(f"\n{formatting.nothing_found(audit)}")
    if audit.since:
        _show_growth(audit)
    show_findings(audit.findings, _MAX_OF_A_KIND)


def show_answer(audit: Audit) -> None:
    """How full, with what, and what to do. It fits 80x24, with room for the prompt."""
    parts = [each for each in audit.parts or [audit] if each.status != "failed"]
    trees = [(part, part.tree) for part in parts if part.tree and part.tree.keys]
    if not trees:
        return
    has_targets = len({part.target for part in parts}) > 1

    def place(part: Audit) -> str:
        return (f"{part.target} " * has_targets + f"db {part.db}: ") if audit.parts else ""

    out.print()
    if servers := {server.address: server for part in parts for server in part.servers}:
        fullest = max(servers.values(), key=lambda each: (each.fullness, each.used_bytes or 0))
        which = f"The fullest of {len(servers)} is {fullest.address}. " * (len(servers) > 1)
        text = which + formatting.fullness(fullest)
        row(out, "Memory", textwrap.fill(text, max(40, _width() - _LABEL_WIDTH)))
    keys, memory = sum(t.keys for _, t in trees), sum(t.memory_bytes for _, t in trees)
    is_sample = any(tree.keys_error for _, tree in trees)
    about = "At least " if audit.status != "complete" else "About " if is_sample else ""
    text = about + units.figure(keys, exact=not is_sample, mark="")
    text += "" if audit.selection == "*" else " selected"
    text += f", holding {units.size(memory)}" if memory else ""
    if elsewhere := sum(other.keys for other in audit.other_databases):
        text += f"; {elsewhere:,} more in other databases"
    _line("Keys", Text(text))
    for growth in audit.growth_tree.children[:1] if audit.growth_tree else ():
        _line("Changed", Text.assemble(formatting.change(growth), " in ", (growth.shape, "cyan")))

    ranked = [(prefix, part) for part, tree in trees for prefix in formatting.prefixes(tree)]
    ranked.sort(key=lambda each: (-each[0].memory_bytes, -each[0].keys))
    rows = [_prefix_cells(prefix, memory) for prefix, _ in ranked[:_MAX_PREFIXES]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for at, (cells, (prefix, part)) in enumerate(zip(rows, ranked, strict=False)):
        figures = "".join(f"{c:>{width}}  " for c, width in zip(cells, widths, strict=True) if c)
        _line("" if at else "Largest", Text.assemble(figures, place(part), (prefix.shape, "cyan")))

    out.print()
    owners = {id(finding): part for part in parts for finding in part.findings}
    first = formatting.first_to_do(finding for part in parts for finding in part.findings)
    for number, finding in enumerate(first[:_MAX_TO_DO], 1):
        left_s = datetime.fromisoformat(finding.at).timestamp() - time.time() if finding.at else 0
        when = f", in {units.duration(left_s)}" if left_s >= 1 else ""
        out.print(f"{number}. {formatting.to_do(finding)}{when}", style="bold")
        _line(None, Text.assemble("   ", place(owners[id(finding)]), subject(finding, 1)))
        if finding.command and len(finding.command) <= 2 * _width() - 5:
            out.print(Text.assemble(("   $ ", "dim"), finding.command))
        else:
            _line(None, Text(f"   See above: {finding.title}", "dim"))
    if not first:
        out.print("No findings.", style="bold green")


def _prefix_cells(prefix: ShapeReport, memory: int) -> tuple[str, ...]:
    about = "~" if prefix.keys_error else ""
    keys = formatting.count(prefix.keys, prefix.keys_error).partition(" ")[0]
    return (
        about + units.size(prefix.memory_bytes) if memory else "",
        formatting.percent(prefix.memory_bytes, memory) if memory else "",
        f"{keys} key " if prefix.keys == 1 else f"{keys} keys",
        f"{formatting.percent(prefix.no_ttl, prefix.keys)} no TTL",
    )


def _line(label: str | None, text: Text) -> None:
    """Never more than one line."""
    line = text if label is None else Text.assemble((f"{label:<{_LABEL_WIDTH}}", "dim"), text)
    line.truncate(_width(), overflow="ellipsis")
    out.print(line)


def _width() -> int:
    return out.width if out.is_terminal else _PIPE_WIDTH


def show_suggested_policy(audit: Audit) -> None:
    out.out(audit.suggested_policy or "", end="")
    if audit.unjudged:
        note(formatting.unjudged(audit))


def show_page_path(path: Path) -> None:
    err.print(f"The page is in {path}")


def _share(shape: ShapeReport, tree: ShapeReport) -> float:
    return max(shape.keys / tree.keys, shape.memory_bytes / (tree.memory_bytes or 1))


def _worth_showing(tree: ShapeReport) -> set[int]:
    """The rows with the largest share of the keys or the memory, each after its parent."""

    def entry(shape: ShapeReport) -> tuple[float, int, ShapeReport]:
        return -_share(shape, tree), id(shape), shape

    chosen: set[int] = set()
    waiting = [entry(tree)]
    while waiting and len(chosen) < (_TERMINAL_ROWS if out.is_terminal else _MAX_ROWS):
        shape = heapq.heappop(waiting)[2]
        chosen.add(id(shape))
        for child in shape.children:
            heapq.heappush(waiting, entry(child))
    return chosen


def _rows(
    shape: ShapeReport, chosen: set[int], lead: str = "", under: str = ""
) -> Iterator[tuple[str, str, ShapeReport | int]]:
    """Lines that lead to the row and that pass under it; a shape, or how many are left out."""
    yield lead, under, shape
    shown = [child for child in shape.children if id(child) in chosen]
    hidden = sum(len(child.leaves()) for child in shape.children if id(child) not in chosen)
    if hidden == 1:  # it takes no more room than a line about it
        shown, hidden = list(shape.children), 0
    for child in shown:
        is_last = child is shown[-1] and not hidden
        lines = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
        yield from _rows(child, chosen, under + lines[0], under + lines[1])
    if hidden:
        yield under + "└─ ", "", hidden


def _show_tree(tree: ShapeReport, *, has_sizes: bool) -> None:
    rows = list(_rows(tree, _worth_showing(tree)))
    shapes = [(lead, shape) for lead, _, shape in rows if isinstance(shape, ShapeReport)]
    heads = ("keys", "no TTL", "memory", "no TTL")
    columns = zip(heads, *(_cells(shape, has_sizes) for _, shape in shapes), strict=True)
    widths = [max(map(len, column)) + 2 for column in columns]
    room = _width() - sum(widths)
    first = min(max(cell_len(lead + cut(s.shape)) for lead, s in shapes), max(room, 20))
    details = [_details(shape, has_sizes) for _, shape in shapes if not shape.children]
    is_wide = not out.is_terminal or first + max(map(len, details), default=0) + 2 <= room

    def numbers(cells: tuple[str, ...]) -> str:
        return "".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))

    out.print(f"\n{'shape':<{first}}{numbers(heads)}", style="dim")
    for lead, under, shape in rows:
        if isinstance(shape, int):
            out.print(
                f"{lead}{units.keys(shape, 'other shape')}, in --json and --html", style="dim"
            )
            continue
        line = Text.assemble(
            (lead, "dim"), (cut(shape.shape), "bold" if shape.children else "cyan")
        )
        if line.cell_len > first:
            out.print(line)
            line = Text(under, "dim")
        line = Text.assemble(line, " " * (first - line.cell_len), numbers(_cells(shape, has_sizes)))
        if not shape.children and (is_wide or _share(shape, tree) >= _WORTH_A_LINE):
            line.append(("  " if is_wide else f"\n{under}  ") + _details(shape, has_sizes), "dim")
        out.print(line)


def _cells(shape: ShapeReport, has_sizes: bool) -> tuple[str, ...]:
    return (
        formatting.count(shape.keys, shape.keys_error),
        formatting.no_ttl(shape),
        formatting.memory(shape.memory_bytes, shape.memory_error) if has_sizes else "?",
        formatting.no_ttl_memory(shape) if has_sizes else "?",
    )


def _details(shape: ShapeReport, has_sizes: bool) -> str:
    parts = [formatting.shares(shape.types, shape.keys)]
    if shape.no_ttl < shape.keys:
        parts.append(f"TTL {formatting.shares(formatting.ttl_bins(shape), shape.keys)}")
    if shape.field_ttls:
        parts.append(formatting.field_ttls(shape))
    if (largest := shape.largest) and has_sizes and largest.name != shape.shape:
        is_named = largest.memory_bytes >= _NAMED_KEY_BYTES or "#" not in largest.name
        size = f"largest {units.size(largest.memory_bytes)}"
        parts.append(f"{size} {cut(largest.name)}" if is_named else size)
    return "; ".join(parts)


def _show_growth(audit: Audit) -> None:
    out.print(f"\n{formatting.since(audit)}", style="bold")
    if not audit.growth:
        out.print(formatting.no_growth(audit))
    elif audit.growth_tree:
        out.print(f"In all: {formatting.change(audit.growth_tree)}")
    for growth in audit.growth[:_MAX_GROWTH]:
        keys, memory = formatting.keys_change(growth), formatting.memory_change(growth)
        state = formatting.state(growth)
        style = "yellow" if growth.memory_bytes > growth.memory_bytes_before else "green"
        noun = "key" if keys in ("+1", "-1") else "keys"
        numbers = (f"{keys:>16} {noun:<4} {memory:>14}  ", style)
        out.print(Text.assemble(numbers, (cut(growth.shape), "cyan"), state and f"  ({state})"))
    if rest := audit.growth[_MAX_GROWTH:]:
        out.print(
            f"and {units.keys(len(rest), 'smaller change')}, in --json and --html", style="dim"
        )
    if skipped := formatting.unjudged_changes(audit):
        out.prose(Text(skipped, "dim"))
    if any(growth.keys_error for growth in audit.growth):
        out.print("~ marks a change that is estimated from a sample.", style="dim")
