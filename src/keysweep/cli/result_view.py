"""A run's result as a summary, and the exit code that goes with it."""

from rich.text import Text

from keysweep import Result
from keysweep.cli import terminal
from keysweep.cli.exits import EXIT_CODES
from keysweep.cli.interrupts import interrupts
from keysweep.keys import units


def exit_code(result: Result) -> int:
    return interrupts.exit_code if result.cancelled else EXIT_CODES[result.status]


def show_summary(result: Result, *, verb: str, done_word: str, unit: str) -> None:
    if result.dry_run:
        headline = (
            f"Dry run: would {verb} {units.keys(result.would_change, unit)}. Nothing was changed."
        )
    else:
        headline = f"{done_word.capitalize()} {units.keys(result.changed, unit)}."
    if result.status != "complete":
        headline = f"{result.status.capitalize()}. {headline}"
    terminal.out.print(Text(headline, "bold green" if result.status == "complete" else "bold red"))
    if not result.dry_run or result.matched != result.would_change:
        _row("matched", f"{result.matched:,} = {' + '.join(_terms(result, done_word))}")
    passes = f" in {result.passes} passes" if result.passes > 1 else ""
    resumed = ", continuing an earlier run" if result.resumed else ""
    _row("time", units.duration(result.seconds) + passes + resumed)
    _row("worst step", f"{units.duration(result.worst_step_seconds)} of server time")
    _show_memory(result.freed_bytes, result.rss_freed_bytes)


def _show_memory(used: int | None, rss: int | None) -> None:
    """Memory that the server can use again is not yet memory that the machine has back."""
    if not used or used < 0:
        return
    _row("used memory", f"about {units.size(used)} freed inside the server, for new keys")
    if rss is None:
        _row("RSS", "not known, so the operating system may have got none of it back")
    elif rss <= 0:
        _row("RSS", "has not fallen: the operating system has got nothing back so far")
    else:
        _row("RSS", f"fell by about {units.size(rss)}, which the operating system has got back")


def _terms(result: Result, done_word: str) -> list[str]:
    done = (
        f"{result.would_change:,} to change"
        if result.dry_run
        else f"{result.changed:,} {done_word}"
    )
    terms = [done, f"{result.gone:,} already gone"]
    terms += [f"{n:,} skipped ({why})" for why, n in result.skipped.items() if why != "dry run"]
    terms += [f"{count:,} failed ({why})" for why, count in result.failed.items()]
    return terms + [f"{result.unknown:,} unknown (the reply was lost)"] * bool(result.unknown)


def _row(label: str, value: str) -> None:
    terminal.out.print(Text.assemble((f"  {label:<12}", "dim"), value))


def show_aftermath(result: Result) -> None:
    """What the user must know or do next. It goes to stderr, with --json too."""
    for text in result.notes:
        terminal.note(text)
    if result.created_meanwhile:
        terminal.note(
            "The application is still creating matching keys: a short check after the pass "
            f"found {result.created_meanwhile:,}. "
            "Stop the writer, then run it again (`delete` also has --until-clean)."
        )
    if result.reason:
        terminal.error(result.reason)
    if result.resumable:
        terminal.err.print("To go on from here, run the same command with --resume.")
