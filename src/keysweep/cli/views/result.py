"""A run's result as a summary, and its notes."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from rich.text import Text

from keysweep import Result, units
from keysweep.cli.views import terminal
from keysweep.engine.events import DRY_RUN
from keysweep.spec import options as opt
from keysweep.sweep.change import Wording
from keysweep.text import show_path

R = TypeVar("R", bound=Result)
_LEAST_FREED_BYTES = 1_000_000  # less is lost among the buffers of other clients


def show_summary(result: Result, wording: Wording) -> None:
    where = f" from {units.keys(result.in_keys)}" if result.in_keys else ""
    if result.dry_run:
        count = units.keys(result.would_change, wording.unit)
        headline = f"Dry run: would {wording.action} {count}{where}. Nothing was changed."
    else:
        headline = f"{wording.done.capitalize()} {units.keys(result.changed, wording.unit)}{where}."
    if result.status != "complete":
        headline = f"{result.status.capitalize()}. {headline}"
    terminal.out.print(Text(headline, "bold green" if result.status == "complete" else "bold red"))
    heading = "to change" if result.dry_run else wording.done
    done = attrgetter("would_change" if result.dry_run else "changed")
    show_parts(result.parts, heading, done)
    if not result.dry_run or result.matched != result.would_change:
        skipped = {why: count for why, count in result.skipped.items() if why != DRY_RUN}
        terms = as_sum(f"{done(result):,} {heading}", vars(result) | {"skipped": skipped})
        _row("matched", f"{result.matched:,} = {terms}")
    passes = f" in {result.passes} passes" if result.passes > 1 else ""
    resumed = ", continuing an earlier run" if result.resumed else ""
    _row("time", units.duration(result.seconds) + passes + resumed)
    _row("slowest batch", f"{units.duration(result.worst_step_seconds)} of server time")
    _show_memory(result.freed_bytes, result.rss_freed_bytes)
    if result.steering:
        _row("steering", ", ".join(steered(each.action, each.pace) for each in result.steering))
    if result.changed and wording.undo and wording.undo.startswith("keysweep "):
        _row("undo", wording.undo)  # the preview has scrolled away by now
    if result.operation == "backup" and result.backup and result.changed:
        _row("saved in", show_path(result.backup))
    if result.run:
        _row("record", f"keysweep runs show {result.run}")


def show_plan_written(result: Result, wording: Wording, apply_command: str) -> None:
    terminal.out.print(
        f"Wrote a plan to {wording.action} these {units.plural(wording.unit)}. "
        "Nothing was changed.",
        style="bold green",
    )
    _row("plan", show_path(result.plan or ""))
    _row("to run it", apply_command)


def show_parts(
    parts: Sequence[R], heading: str, count: Callable[[R], int], *, to_stderr: bool = False
) -> None:
    """A row for each database, if there are several."""
    rows = [
        [part.target, "?" if part.db is None else str(part.db), f"{count(part):,}", part.status]
        for part in parts
    ]
    heads = ["server", "db", heading, "status"]
    if len({(part.target, part.db) for part in parts}) < len(parts):  # the files of `enforce`
        for row, name in zip([heads, *rows], ["of", *(p.backup or "" for p in parts)], strict=True):
            row.append(name.removesuffix(".ksb").rpartition(".")[2].replace("ttls", "TTLs"))
    if rows and not (to_stderr and terminal.shows_events()):
        console = terminal.err if to_stderr else terminal.out
        terminal.table(console, [heads, *rows], 2, right=range(1, 3))


def steered(action: str, pace: Mapping[str, float | None]) -> str:
    """As it would be typed after `keysweep runs`."""
    return " ".join([action, *(o.as_typed(pace[o.name]) for o in opt.LIMITS if o.name in pace)])


def _show_memory(used: int | None, rss: int | None) -> None:
    """Memory that the server can use again is not yet memory that the machine has back."""
    if not used or used < _LEAST_FREED_BYTES:
        return
    _row("used memory", f"fell by about {units.size(used)}")
    if rss is None:
        _row("RSS", "not known")
    elif rss <= 0:
        _row("RSS", "unchanged so far: the server keeps that memory for new keys")
    else:
        _row("RSS", f"fell by about {units.size(rss)}")


def as_sum(done: str, counts: Mapping[str, Any]) -> str:
    """What has become of the matches. `counts` has the fields of a result, as a record does."""
    terms = [done, f"{counts['gone']:,} already gone"]
    for name in ("skipped", "failed"):
        terms += [f"{count:,} {name} ({why})" for why, count in counts[name].items()]
    if counts["unknown"]:
        terms.append(f"{counts['unknown']:,} unknown (the reply was lost)")
    return " + ".join(terms)


def _row(label: str, value: str) -> None:
    terminal.out.prose(Text.assemble((f"  {label:<15}", "dim"), value))


def show_notes(result: Result) -> None:
    """What the user must know or do next. It goes to stderr, with --json too."""
    for text in result.notes:
        terminal.note(text)
    if result.created_meanwhile:
        terminal.note(
            "The application is still creating matching keys: a short check after the scan "
            f"found {result.created_meanwhile:,}. "
            "Stop whatever writes them, then run this command again. "
            "`delete --until-clean` repeats the scan by itself."
        )
    if result.reason:
        terminal.error(result.reason)
    if result.resumable:
        terminal.advice("To continue from here, run the same command with --resume.")
