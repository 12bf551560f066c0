"""The output of `restore --list`: the keys on stdout, and where they came from on stderr."""

from contextlib import closing
from dataclasses import asdict, replace

from keysweep import BackupListing, BackupSummary, Result, units
from keysweep.cli.views import listing, terminal
from keysweep.cli.views.outcome import outcome
from keysweep.engine.events import total
from keysweep.operations.scan import Page
from keysweep.sweep.verdict import Evidence, verdict
from keysweep.text import show


def show_backups(backups: list[BackupListing], *, as_json: bool, with_places: bool) -> Result:
    """Several are the files of one folder. Returns the result of all."""
    for backup in backups:
        with closing(backup.pages()) as pages:
            next(pages, None)
            if summary := backup.summary:
                if not as_json:
                    _show_summary(summary)
                address = summary.server.partition(" at ")[2]
                located = (Page(address, summary.db, keys) for keys in pages)
                listing.show_keys(located, as_json=as_json, with_places=with_places)
    results = [backup.result for backup in backups if backup.result is not None]
    worst = min(results, key=bool, default=Result(**verdict(Evidence(is_covered=True)).fields))
    result = replace(worst, **total(results))
    summaries = [backup.summary and _as_json(backup.summary) for backup in backups]
    outcome.keep(result, keys=[], backup=summaries if with_places else summaries[0])
    outcome.print_json()  # before any note, which would land in the middle of its line
    return result


def _show_summary(summary: BackupSummary) -> None:
    key = "" if summary.members_of is None else show(summary.members_of)
    if summary.kind == "members":
        held = units.keys(summary.saved, "member") + (f" of {key}" if key else "")
    elif summary.kind == "entries":
        held = f"{units.keys(summary.saved, 'entry')}, of the keys below"
    else:
        what = {"ttls": "old TTLs", "names": "old names"}.get(summary.kind, summary.kind)
        held = f"the {what} of {units.keys(summary.saved)}"
        held += f", and their members in {key}" if key else ""
    if summary.selected != summary.saved:
        held += f"; {summary.selected:,} selected"
    terminal.row(terminal.err, "Source", f"db {summary.db} of {summary.server}")
    terminal.row(terminal.err, "Saved", f"{summary.created:%Y-%m-%d %H:%M} UTC")
    terminal.row(terminal.err, "Holds", held)


def _as_json(summary: BackupSummary) -> dict[str, object]:
    key = None if summary.members_of is None else show(summary.members_of)
    return asdict(summary) | {"created": summary.created.isoformat(), "members_of": key}
