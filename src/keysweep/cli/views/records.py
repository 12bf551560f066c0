"""The output of `keysweep runs`."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from keysweep import units
from keysweep.cli.views import terminal
from keysweep.cli.views.result import as_sum, steered
from keysweep.cli.views.terminal import cut, out, printable
from keysweep.operations import all_operations
from keysweep.pace.settings import Pace
from keysweep.spec import options as opt
from keysweep.spec.kinds import Option
from keysweep.storage.run_records import LIVE, Record

_STEERED = {
    "pause": "Paused {run}. To go on: keysweep runs continue {id}",
    "continue": "Continued {run}.",
    "stop": "Stopped {run}.",
    "set": "Set the pace of {run}.",
}


def show_list(records: list[Record], *, as_json: bool) -> None:
    if as_json:
        out.out(json.dumps({"runs": list(map(_public, records))}))
    elif not records:
        out.print("No run is going on, and none has been recorded for this user.")
    else:
        rows = [
            [each["run"], _status(each), f"{each['changed']:,}", _where(each, 28), what(each)]
            for each in records
        ]
        heading = ["id (UTC)", "status", "changed", "where", "what"]
        terminal.table(out, [heading, *rows], 0, right=range(2, 3))


def show_steered(record: Record, action: str, *, as_json: bool) -> None:
    if as_json:
        out.out(json.dumps(_public(record)))
        return
    run = f"{record['run']} ({what(record)}), with {record['changed']:,} changed"
    text = (
        "{run} was complete before it could stop."
        if record["status"] == "complete" and action == "stop"
        else _STEERED[action]
    )
    if record["resumable"]:
        text += " To go on, run its command again with --resume."
    out.print(text.format(run=run, id=record["run"]))


def show_record(record: Record, *, as_json: bool) -> None:
    out.out(json.dumps(_public(record)) if as_json else "\n".join(_markdown(record)))


def show_removed(id: str, *, as_json: bool) -> None:
    out.out(json.dumps({"removed": id}) if as_json else f"Removed the record {id}.")


def _public(record: Record) -> Record:
    return {name: value for name, value in record.items() if name != "answers"}


def _status(record: Record) -> str:
    status: str = record["status"]
    return f"{status} {record['fraction']:.0%}" if status in (*LIVE, "killed") else status


def _where(record: Record, length: int) -> str:
    db = "" if record["db"] is None else f"/{record['db']}"
    return printable(cut(record["target"], length)) + db


def what(record: Record) -> str:
    text = f"{_command(record)} {_selection(record)}"
    return printable(cut(("dry run of " if record["dry_run"] else "") + text, 70))


def _command(record: Record) -> str:
    return "members --delete" if record["operation"] == "delete_members" else record["operation"]


def _selection(record: Record) -> str:
    selection: str = record["selection"]
    if "from_prefix" in record["arguments"]:
        selection += " from {from_prefix} to {to_prefix}".format_map(record["arguments"])
    arguments = record["arguments"]
    if (key := " or ".join(arguments.get("keys", ())) or arguments.get("key")) is None:
        return selection
    if (template := record["arguments"].get("dangling")) is None:
        return f"{selection} in {key}"
    return f"those with no key {template} among {selection} in {key}"


def _markdown(record: Record) -> Iterator[str]:
    yield f"### keysweep {_command(record)}: {_status(record)}\n"
    pace, first_pace = _pace(record["pace"]), _pace(record.get("first_pace") or record["pace"])
    digest = record.get("plan_sha256")
    rows = {
        "Run": record["run"],
        "Note": _code(record["note"]),
        "Selection": _code(_selection(record)),
        "Options": _code(_flags(_options_of(record), record["arguments"])),
        "Target": _target(record),
        "By": f"{_code(record['user'])} on {_code(record['host'])}",
        "Version": record["version"],
        "Started": record["started_at"],
        "Ended": record["ended_at"]
        and f"{record['ended_at']}, after {units.duration(record['seconds'])}",
        "Resumed": record["resumed"] and "it continued an earlier run, whose keys are not counted",
        "Plan": _code(record["plan"]) + (f", SHA-256 {_code(digest)}" if digest else ""),
        "Backup": _code(record["backup"]),
        "Pace": pace if pace == first_pace else f"{first_pace} at first, and {pace} in the end",
        "Members" if "key" in record["arguments"] else "Keys": _counts(record),
        "Used memory": record["freed_bytes"]
        and f"fell by about {units.size(record['freed_bytes'])}",
        "Reason": _code(record["reason"]),
    }
    yield from (f"- **{label}:** {text}" for label, text in rows.items() if text)
    if record["notes"]:
        yield "- **Remarks:**"
    yield from (f"  - {_code(note)}" for note in record["notes"])
    if record["steering"]:
        yield "- **Steering:**"
    for each in record["steering"]:
        yield f"  - {each['at']} {_code(steered(each['action'], each['pace']))}"
    if record["parts"]:
        yield "- **Databases:**"
    for part in record["parts"]:
        yield f"  - {_target(part)}: {part['status']}, {_counts(part)}"


def _target(record: Record) -> str:
    return ("" if record["db"] is None else f"db {record['db']} of ") + _code(record["target"])


def _pace(limits: Record) -> str:
    usual = vars(Pace())
    unusual = {name: value for name, value in limits.items() if value != usual.get(name)}
    return _code(_flags(opt.PACE, unusual)) or "the default"


def _counts(record: Record) -> str:
    terms = printable(as_sum(f"{record['changed']:,} changed", record))
    at_least = "at least " if record["status"] == "killed" else ""
    return f"{at_least}{record['matched']:,} matched = {terms}"


def _options_of(record: Record) -> list[Option[Any]]:
    operation = all_operations().get(record["operation"])
    return [*(operation.options if operation else ()), opt.KEYS_FROM, *opt.CHANGE]


def _flags(options: Iterable[Option[Any]], arguments: Record) -> str:
    named = (option for option in options if option.name in arguments)
    is_flag = (option for option in named if option.all_flags)
    return " ".join(dict.fromkeys(option.as_typed(arguments[option.name]) for option in is_flag))


def _code(text: str | None) -> str:
    """A code span, so that nothing in it is read as Markdown or HTML."""
    if not text:
        return ""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if len(fence) > 1 else ""
    return f"{fence}{space}{printable(text)}{space}{fence}"
