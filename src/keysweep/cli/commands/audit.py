import os
import re
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import cast

import keysweep
from keysweep.analysis.page import index_page, report_page
from keysweep.cli.command import value
from keysweep.cli.runs import command_of, exit_code, read_selection, read_spec, run_inspection
from keysweep.cli.target import (
    changes_keys,
    part_words,
    target_words,
    what_commands_lack,
    with_server,
)
from keysweep.cli.views import audit as views
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.result import show_notes
from keysweep.cli.views.terminal import note
from keysweep.operations.audit import Auditing
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, Given

_ON_A_REPLICA = (
    "This server is a replica, so its keys must be changed on its primary. "
    "Put the primary's URL in place of PRIMARY_URL in the commands."
)
_HTML = File(
    "html",
    "FILE",
    "Also write the report to this file, as a web page that works offline. With several "
    "databases, it links to a file for each, named after it.",
)


def _run(given: Given) -> int:
    _refuse_snapshot_file(read_selection(opt.BY_NAME, given))
    spec, html, as_json = read_spec(Auditing, given), value(_HTML, given), given["json"]
    selection, target, suggest_policy = spec.selection, spec.target, spec[opt.SUGGEST_POLICY]
    if suggest_policy and any(pattern.endswith(b".toml") for pattern in selection.patterns):
        raise keysweep.RefusedError("--suggest-policy prints the policy; save it with > FILE")
    if html:
        _check_page_path(html)
    report = cast(keysweep.Audit, run_inspection(spec))
    if report.parts:
        parts = tuple(_with_full_commands(part, part_words(given, part)) for part in report.parts)
        added = [views.about(part) + _ON_A_REPLICA for part in parts if _ON_A_REPLICA in part.notes]
        report = replace(report, parts=parts, notes=(*report.notes, *added))
    else:
        report = _with_full_commands(report, target_words(given, target))
    outcome.keep(report)
    notes = report.notes
    if suggest_policy and not as_json:
        views.show_suggested_policy(report)
    elif not as_json:
        notes = views.show_audits(report)
    missing = what_commands_lack(given, target)
    if html:
        _save_pages(report, html, missing)
    has_commands = any(f.command for each in report.parts or [report] for f in each.findings)
    if missing and has_commands and not (suggest_policy or as_json):
        notes = (*notes, missing)
    for text in notes:
        note(text)
    if not (suggest_policy or as_json):
        views.show_answer(report)
    show_notes(replace(report, notes=()))
    return exit_code(report)


def _page_path(html: Path, part: keysweep.Audit) -> Path:
    server = re.sub(r"[^\w.]+", "-", part.target).strip("-")[:100]
    return html.with_name(f"{html.stem}-{server}-db{part.db}.html")


def _save_pages(report: keysweep.Audit, html: Path, missing: str) -> None:
    def has_page(each: keysweep.Audit) -> bool:
        return each.tree is not None and each.status != "failed"

    if report.parts:
        names = [_page_path(html, part).name if has_page(part) else "" for part in report.parts]
        for part, name in zip(report.parts, names, strict=True):
            if name:
                _save_page(html.with_name(name), report_page(part, missing, index=html.name))
        _save_page(html, index_page(report, names))
    elif has_page(report):
        _save_page(html, report_page(report, missing))
    else:
        return
    views.show_page_path(html)


def _save_page(path: Path, page: str) -> None:
    """Written atomically, and readable by its owner only: it can hold keys."""
    try:
        with NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as file:
            try:
                file.write(page)
                file.flush()
                os.replace(file.name, path)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        raise keysweep.FailedError(
            f"the audit is done, but --html cannot write {path}: {error.strerror}"
        ) from None


def _refuse_snapshot_file(selection: keysweep.Selection) -> None:
    for glob in selection.globs:
        is_snapshot = glob.text.lower().endswith((b".rdb", b".aof", b".rdb.gz"))
        if glob.is_literal and is_snapshot and (b":" not in glob.text or os.path.isfile(glob.text)):
            raise keysweep.RefusedError(
                "the argument of audit is a key pattern; to audit an RDB file, put --snapshot "
                "before it, or if keys start with that text, use --prefix"
            )


def _with_full_commands(report: keysweep.Audit, server: list[str]) -> keysweep.Audit:
    is_replica = {each.role for each in report.servers} == {"replica"}
    if not (is_replica and any(changes_keys(finding.command) for finding in report.findings)):
        return replace(report, findings=with_server(report.findings, server))
    # From here, the address that a replica has for its primary may be another server's.
    primary = ["-u", "PRIMARY_URL", "-n", str(report.db)]
    findings = with_server(report.findings, server, primary=primary)
    return replace(report, findings=findings, notes=(*report.notes, _ON_A_REPLICA))


def _check_page_path(path: Path) -> None:
    """Checked before a scan that may take an hour."""
    if os.path.lexists(path) and not (path.is_file() and path.suffix.lower() in (".html", ".htm")):
        raise keysweep.RefusedError(
            f"--html would replace {path}; give a new name, or a .html file"
        )
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise keysweep.RefusedError(f"--html cannot write in {path.parent}; choose another folder")


command = command_of(Auditing, _run, [_HTML])
