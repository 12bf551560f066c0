import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import keysweep
from keysweep.cli import result_view, terminal
from keysweep.cli.audit_view import show_audit
from keysweep.cli.groups import Group, panel
from keysweep.cli.looking import aimed, changes_keys, with_progress
from keysweep.cli.options import Json, PaceOptions, SelectionOptions
from keysweep.cli.outcome import outcome
from keysweep.cli.pasting import target_words
from keysweep.cli.target_options import TargetOptions

_option = panel("Audit")


def _of_a_server(selection: SelectionOptions) -> keysweep.Selection:
    for glob in selection.globs:
        is_snapshot = glob.text.lower().endswith((b".rdb", b".aof", b".rdb.gz"))
        if glob.is_literal and is_snapshot and (b":" not in glob.text or os.path.isfile(glob.text)):
            raise keysweep.RefusedError(
                "audit reads a running server, not an RDB or AOF file, and its argument is a key "
                "pattern. Audit the server or a replica of it; for keys named so, use --prefix"
            )
    return selection


def audit(
    context: typer.Context,
    selection: Annotated[keysweep.Selection, Group(_of_a_server)],
    target: TargetOptions,
    pace: PaceOptions,
    full: Annotated[bool, _option("--full", "Walk everything, instead of sampling.")] = False,
    separator: Annotated[str, _option("--separator", "Where names are split.", "TEXT")] = ":",
    html: Annotated[Path | None, _option("--html", "Also write one offline page.", "FILE")] = None,
    since: Annotated[
        Path | None, _option("--since", "Compare with an earlier audit's --json.", "FILE")
    ] = None,
    suggest_policy: Annotated[
        bool, _option("--suggest-policy", "Walk everything, and print a first policy file.")
    ] = False,
    show_keys: Annotated[
        bool, _option("--show-keys", "Do not mask the largest keys' ids.")
    ] = False,
    as_json: Json = False,
) -> int:
    if suggest_policy and any(pattern.endswith(b".toml") for pattern in selection.patterns):
        raise keysweep.RefusedError("--suggest-policy prints the policy; save it with > FILE")
    if html:
        _check_page_path(html)
    report = with_progress(
        lambda hooks: keysweep.audit(
            target,
            selection,
            full=full,
            separator=separator,
            since=since,
            show_keys=show_keys,
            suggest_policy=suggest_policy,
            pace=pace,
            hooks=hooks,
        )
    )
    report = _with_aimed_commands(report, target_words(context, target))
    outcome.keep(report)
    if suggest_policy and not as_json:
        terminal.out.out(report.suggested_policy or "", end="")
    elif report.status != "failed" and not as_json:
        show_audit(report)
    if html and report.tree and report.status != "failed":
        try:
            _write_page(html, keysweep.audit_page(report))
        except OSError as error:
            raise keysweep.FailedError(
                f"the audit is done, but --html cannot write {html}: {error.strerror}"
            ) from None
        terminal.err.print(f"The page is in {html}")
    result_view.show_aftermath(report)
    return result_view.exit_code(report)


def _with_aimed_commands(report: keysweep.Audit, server: list[str]) -> keysweep.Audit:
    is_replica = {each.role for each in report.servers} == {"replica"}
    if not (is_replica and any(changes_keys(finding.command) for finding in report.findings)):
        return replace(report, findings=aimed(report.findings, server))
    # From here, the address that a replica has for its primary may be another server's.
    primary = ["-u", "PRIMARY_URL", "-n", str(report.db)]
    note = (
        "This server is a replica, so its keys must be changed on its primary. "
        "Put the primary's URL in place of PRIMARY_URL in the commands."
    )
    findings = aimed(report.findings, server, primary=primary)
    return replace(report, findings=findings, notes=(*report.notes, note))


def _check_page_path(path: Path) -> None:
    """Before a walk that may take an hour."""
    if os.path.lexists(path) and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise keysweep.RefusedError(
            f"--html would replace {path}; give a new name, or a .html file"
        )
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise keysweep.RefusedError(f"--html cannot write in {path.parent}; choose another folder")


def _write_page(path: Path, page: str) -> None:
    """Whole or not at all, and for its owner only: it can hold key names."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
        try:
            file.write(page)
            file.flush()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)
