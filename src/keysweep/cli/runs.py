"""The command of an operation, and the three ways to run one: to change, list or inspect keys."""

import gc
import os
import resource
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from keysweep.cli.command import JSON, MONITORING, SHOW_KEYS, YES, Command, Options, values
from keysweep.cli.interrupts import interrupts
from keysweep.cli.target import join, on_target, read_targets, target_words
from keysweep.cli.views import listing, question, terminal
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.preview import show_preview, show_preview_event
from keysweep.cli.views.progress import ProgressView
from keysweep.cli.views.result import show_notes, show_parts, show_plan_written, show_summary
from keysweep.engine.events import Result, matches_in
from keysweep.errors import RefusedError
from keysweep.keys.selection import Selection
from keysweep.operations.scan import Scan
from keysweep.pace.settings import Pace
from keysweep.preview.estimate import Preview
from keysweep.spec import options as opt
from keysweep.spec.kinds import Given
from keysweep.spec.spelling import reader
from keysweep.sweep.change import Change
from keysweep.sweep.driver import sweep
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import Hooks, Spec
from keysweep.sweep.verdict import EXIT_CODES
from keysweep.text import show

_NICENESS = 5
_OPEN_FILES = 10_000
VIOLATIONS = 4  # found by `check`, `guard` or --expect-none
_CLOSED_PIPE = 0  # the exit code when the reader, such as `head`, has all that it wants


def command_of(
    operation: type[Operation],
    run: Callable[[Given], int] | None = None,
    more: Options = (),
    shown_as: type[Operation] | None = None,
) -> Command:
    """With all that the operation declares. A change needs no `run` of its own."""
    shown_as = shown_as or operation
    grouped = (*opt.METRICS, *opt.OF_SNAPSHOT)
    options = [o for o in (*operation.options, *operation.shared_options) if o not in grouped]
    of_snapshot = [o for o in (opt.SNAPSHOT, opt.SERVER_PROGRAM) if o in shown_as.shared_options]
    counts = f"Count exactly how many {operation.would}, and change nothing."
    dry_run = replace(opt.DRY_RUN, help=counts)
    own = [dry_run if each is opt.DRY_RUN else each for each in options if each is not opt.ALL_DBS]
    selects = [*operation.selects, opt.QUOTED_INPUT] if operation.selects else []
    return Command(
        shown_as.name,
        run or (lambda given: run_change(read_spec(operation, given), given)),
        examples=shown_as.examples,
        common=shown_as.common,
        options=[*own, *more, *((YES, SHOW_KEYS) if operation.writes else ()), JSON],
        groups={
            "Selection options": selects,
            "Target options": (*opt.TARGET, *of_snapshot),
            "Options for several databases": opt.SEVERAL if opt.ALL_DBS in options else (),
            "Pace options": opt.PACE,
            "Monitoring options": MONITORING,
        },
    )


def read_spec(operation: type[Operation], given: Given) -> Spec:
    call = {"selection": read_selection(operation.selects, given)} if operation.selects else {}
    call |= values((*operation.options, *operation.shared_options), given)
    if given.get("snapshot"):
        call["snapshot"] = given["snapshot"]
    else:
        call.pop("db", None)  # the target has it
    pace = Pace(**values(opt.PACE, given))
    return Spec.of(operation, {**call, "target": read_targets(given), "pace": pace})


def read_selection(selects: Options, given: Given) -> Selection:
    _refuse_lost_exclusion(given["patterns"])
    typed = values(selects, given)
    if typed.get("keys_from") == "-":
        if not sys.stdin:
            raise RefusedError("--keys-from - reads standard input, which is closed; give a file")
        typed["keys_from"] = sys.stdin.buffer
    return Selection(*typed.pop("patterns"), **typed)


def _refuse_lost_exclusion(patterns: Sequence[str]) -> None:
    """In `'a:*' --exclude a:1 a:2`, the last word would be selected instead of excluded."""
    for option, word in zip(sys.argv, sys.argv[2:], strict=False):
        wider = (p.removesuffix("*") for p in patterns if p.endswith("*") and p != word)
        if option == "--exclude" and word in patterns and word.startswith(tuple(wider)):
            raise RefusedError(
                "--exclude takes one pattern, so the word after it would be selected instead of "
                "excluded; repeat --exclude for each pattern"
            )


def run_change(spec: Spec, given: Given, conclude: Callable[[Result], int] | None = None) -> int:
    """Preview, question, progress and summary. Returns the exit code, or that of `conclude`."""
    change = spec.operation(spec)  # its refusals are graver than that of a missing terminal
    assert isinstance(change, Change)
    dry_run, plan, selection, keyboard = spec[opt.DRY_RUN], spec[opt.PLAN], spec.selection, None
    wording = change.wording
    if wording.without_backup:
        undo = f"none: {wording.without_backup} without --backup FILE"
        if backup := spec[opt.BACKUP]:
            undo = on_target(["keysweep", "restore", str(backup.absolute())], given, spec.target)
        wording = replace(wording, undo=undo)
    has_terminal = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    if not (given["yes"] or spec.changes_nothing or (change.only_reads and not has_terminal)):
        reads_stdin = not isinstance(selection.keys_from, Path | None)
        keyboard = question.require_keyboard("use --dry-run", stdin_is_taken=reads_stdin)
    progress = ProgressView(wording.done)
    reader.target_flags = join(target_words(given, spec.target))

    def show(preview: Preview) -> None:
        progress.clear()  # of any check that came first
        if terminal.shows_events() and not keyboard:
            show_preview_event(preview)
        else:
            label, undo = ("Dry run", None) if dry_run else (wording.label, wording.undo)
            show_preview(preview, label=label, undo=undo, show_keys=given.get("show_keys", False))

    def confirm(preview: Preview) -> bool:
        assert keyboard
        progress.clear()
        return question.confirm_change(keyboard, wording, preview)

    hooks = Hooks(
        on_preview=show,
        confirm=confirm if keyboard else None,
        on_progress=progress.show,
        cancel=interrupts.cancel,
        steering=progress.steering,
        record=True,
    )
    outcome.is_dry_run = spec.changes_nothing
    _prepare_process()
    with interrupts.gently():
        with progress:
            result = sweep(replace(spec, hooks=hooks))
            outcome.keep(result)
        if result and not (result.matched or spec.applied) and change.needs_all_flag(spec):
            _refuse_file_names(selection)
        if plan and result.status == "complete" and not given["json"]:
            apply_command = on_target(["keysweep", "apply", str(plan)], given, spec.target)
            show_plan_written(result, wording, apply_command)
        elif not given["json"]:
            show_summary(result, wording)
        if conclude and not plan:
            return conclude(result)
        show_notes(result)
    return exit_code(result)


def _refuse_file_names(selection: Selection) -> None:
    """The shell turns an unquoted session:* into session:notes.txt if there is such a file."""
    if selection.patterns and all(
        b"/" not in each and os.path.lexists(each) for each in selection.patterns
    ):
        raise RefusedError(
            f"no key matches, and {show(selection.patterns[0])} is a file here, so the shell has "
            "probably expanded the pattern. Put it in quotes, as in 'session:*'"
        )


def run_listing(spec: Spec, given: Given) -> int:
    """Print the keys, their number, or JSON. Returns the exit code."""
    count, as_json = given["count"], given["json"]
    # A live bar would garble keys that reach the same terminal, directly or through a pipe.
    is_apart = count or (sys.stdout.seekable() and not sys.stdout.isatty())
    progress = ProgressView("found", counts_matches=True, may_be_live=is_apart)
    is_shown = is_apart or not sys.stderr.isatty() or terminal.err.progress_mode != "auto"
    on_progress = progress.show if is_shown else outcome.keep_progress
    hooks = Hooks(on_progress=on_progress, cancel=interrupts.cancel, steering=progress.steering)
    scan = Scan(replace(spec, hooks=hooks))
    is_several = spec[opt.ALL_DBS] or isinstance(spec.target, list)
    _prepare_process()
    with interrupts.gently(), progress, closing(scan.pages_by_database()) as pages:
        try:
            if count:
                scan.count()
            else:
                listing.show_keys(pages, as_json=as_json, with_places=is_several)
        except BrokenPipeError:
            return VIOLATIONS if spec[opt.EXPECT_NONE] else _CLOSED_PIPE
    result = scan.result
    assert result is not None
    outcome.keep(result, **({} if count else {"keys": []}))
    if as_json:
        outcome.print_json()  # before any note, which would land in the middle of its line
    elif count:
        listing.show_count(result)
    if not as_json:
        show_parts(result.parts, "found", lambda part: part.matched, to_stderr=True)
    show_notes(result)
    if spec[opt.EXPECT_NONE] and (found := matches_in(result)) and not result.cancelled:
        terminal.error(f"expected no match, and found {found:,}")
        return VIOLATIONS
    return exit_code(result)


def run_inspection(spec: Spec) -> Result:
    _prepare_process()
    with interrupts.gently(), ProgressView("measured", counts_matches=True) as progress:
        hooks = Hooks(
            on_progress=progress.show, cancel=interrupts.cancel, steering=progress.steering
        )
        return sweep(replace(spec, hooks=hooks))


def exit_code(result: Result) -> int:
    return interrupts.exit_code if result.cancelled else EXIT_CODES[result.status]


def _prepare_process() -> None:
    os.nice(_NICENESS)  # on a machine shared with the server or its clients, they go first
    with suppress(ValueError, OSError):  # each of many databases has files open
        now, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(now, min(most, _OPEN_FILES)), most))
    gc.freeze()  # a collection that went through all the modules would take tens of milliseconds
    gc.set_threshold(50_000)  # the keys that a backup or restore holds are objects, but no garbage
    gc.enable()
