"""List running and past runs, show or remove a record, or pause, stop or slow one."""

import time
from contextlib import suppress
from typing import Any

from keysweep.cli.command import JSON, LIMITS, Command, changed_limits
from keysweep.cli.views import records as views
from keysweep.cli.views import terminal
from keysweep.errors import FailedError, RefusedError
from keysweep.spec.kinds import Choice, Flag, Given, Text
from keysweep.storage import run_records as records
from keysweep.storage.run_records import LIVE, Record

_LISTED = 20
_SEARCHED = 500  # for unfinished runs
_ANSWER_S = 5.0
_POLL_S = 0.03

_ACTION = Choice(
    "action",
    "[ACTION]",
    "show, remove, pause, continue, stop or set. Only the user who started a run can steer it.",
    flags="",
    choices=("show", "remove", "pause", "continue", "stop", "set"),
)
_ID = Text(
    "id",
    "[ID]",
    "A run's id, or its last four characters. Without it: the run that is going on, if there is "
    "just one. If there is none, `show` takes the last.",
    flags="",
)
_ALL = Flag("all", help="List every record that is kept.")


def _run(given: Given) -> int:
    action, id, every, as_json = (given[name] for name in ("action", "id", "all", "json"))
    limits = changed_limits(given)
    if limits and action != "set":
        raise RefusedError("the pace options belong to `keysweep runs set`")
    if action is None:
        views.show_list(_listed(every), as_json=as_json)
    elif action == "show":
        views.show_record(records.read_record(_find(id, must_run=False)), as_json=as_json)
    elif action == "remove":
        views.show_removed(_remove(id), as_json=as_json)
    else:
        views.show_steered(
            _steer(_find(id, must_run=True), action, limits), action, as_json=as_json
        )
    return 0


def _listed(every: bool) -> list[Record]:
    """Running ones first. An unfinished run is left out once a later one has done its work."""
    running, done = records.running_ids(), set()
    listed: list[Record] = []
    ids = records.all_ids()[: None if every else _SEARCHED]
    for id in dict.fromkeys([*running, *ids]):
        try:
            record = records.read_record(id)
        except RefusedError as error:
            if id not in running:  # else it has just ended, having changed nothing
                terminal.note(str(error))
            continue
        work = repr([record.get(name) for name in ("operation", "selection", "target", "db")])
        if (
            every
            or len(listed) < _LISTED
            or id in running
            or (record["status"] != "complete" and work not in done)
        ):
            listed.append(record)
        done.add(work)
    return listed


def _find(given: str | None, *, must_run: bool) -> str:
    running = records.running_ids()
    if given is None:
        found = running or ([] if must_run else records.all_ids()[:1])
        if not found:
            what = "is going on" if must_run else "has been recorded"
            raise RefusedError(f"no run {what} for this user, in {records.records_folder()}")
    else:
        found = [id for id in records.all_ids() if given in (id, id[-4:])]
        found = [id for id in found if id in running] or found
        if not found:
            raise RefusedError(
                f"there is no such run in {records.records_folder()}; `keysweep runs` lists them"
            )
    if len(found) > 1:
        each = (f"{id} ({views.what(records.read_record(id))})" for id in found[:5])
        raise RefusedError(f"say which run you mean: {', '.join(each)}")
    if must_run and found[0] not in running:
        raise RefusedError(f"the run {found[0]} has ended, so it cannot be steered")
    return found[0]


def _remove(given: str | None) -> str:
    if given is None:
        raise RefusedError("say which record to remove; `keysweep runs --all` lists their ids")
    if records.is_running(id := _find(given, must_run=False)):
        raise RefusedError(f"the run {id} is going on; wait for it, or `keysweep runs stop {id}`")
    try:
        records.remove(id)
    except OSError as error:
        raise FailedError(f"cannot remove the record {id}: {error.strerror}") from None
    return id


def _steer(id: str, action: str, limits: dict[str, Any]) -> Record:
    """Returns the record once the run has answered."""
    record = records.read_record(id)
    steered_before = len(record["steering"])
    request, until = records.send_request(id, action, limits), time.monotonic() + _ANSWER_S
    while time.monotonic() < until:
        time.sleep(_POLL_S)
        has_ended = not records.is_running(id)
        with suppress(RefusedError):  # a run that has changed nothing keeps no record
            record = records.read_record(id)
        if has_ended and action != "stop" and len(record["steering"]) == steered_before:
            raise RefusedError(f"the run {id} has just ended")
        if has_ended:
            return record | ({"status": "incomplete"} if record["status"] in LIVE else {})
        if refusal := record.get("answers", {}).get(request):
            raise RefusedError(refusal)
        if request in record.get("answers", {}) and action != "stop":
            return record
    raise FailedError(
        f"the run {id} has not answered within {_ANSWER_S:.0f} s. Its process, {record['pid']}, "
        "may be suspended or waiting for confirmation. The request takes effect when it continues"
    )


command = Command(
    "runs",
    _run,
    examples={
        "List the runs that are going on or unfinished, and the last twenty": "keysweep runs",
        "Slow down the one that is going on": "keysweep runs set --rate 5000",
        "Print a run's record as Markdown, for a ticket": "keysweep runs show 20300131-230000-4f2a",
    },
    common="--all --json",
    options=[_ACTION, _ID, _ALL, JSON],
    groups={"Options of `set`; `none` lifts --rate, --max-keys or --max-time": LIMITS},
)
