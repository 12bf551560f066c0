"""The verdict on an invocation that has ended, from what the settled servers hold."""

import signal

from chaos_app import INDEX
from chaos_faults import KEEP_THE_SCAN, UNDO_CHANGES, set_own_ttls, take_keys_out_of_the_index

STATUS = {0: "complete", 1: "failed", 2: "refused", 3: "incomplete"}


def judge(run):
    """Each broken promise, with the keys or figures that show it."""
    command, code = run.command, run.process.returncode
    found, left = run.app.contents(), run.left()
    verdict = {"wrong keys": command.wrong_keys(found)}
    if code == 0 and command.is_undo:
        verdict["inexact restores"] = command.inexact(found)
    elif code == 0:
        verdict["false completes"] = dict.fromkeys(left, "is left")
    if command.empties_index:
        members = found[INDEX].value if INDEX in found else {}
        verdict["keys out of the index"] = dict.fromkeys(left - members.keys(), "still exists")
        if code == 0:
            stale = filter(command.selects, members.keys() - found.keys())
            verdict["members left in the index"] = dict.fromkeys(stale, "is no key")
    if code != -signal.SIGKILL:
        verdict["false reports"] = dict(_false_reports(run))
    return {promise: evidence for promise, evidence in verdict.items() if evidence}


def _parts(counts):
    plain = sum(counts[name] for name in ("changed", "gone", "unknown"))
    return plain + sum(counts["skipped"].values()) + sum(counts["failed"].values())


def _false_reports(run):
    if "Traceback" in run.stderr or run.process.returncode not in STATUS:
        yield "exit", f"{run.process.returncode} is a crash"
        return
    result, command, faults = run.result, run.command, set(run.faults)
    matched, changed = result["matched"], result["changed"]
    if result["status"] != STATUS[run.process.returncode]:
        yield "status", f"is {result['status']} with exit {run.process.returncode}"
    if any(counts["matched"] != _parts(counts) for counts in (result, *result["nodes"])):
        yield "matched", "is not the sum of its parts"
    handled = len(run.open_at_start - run.open() - run.app.given_ttl - run.app.unindexed)
    if matched < handled:
        yield "matched", f"is {matched}, and {handled} keys changed"
    if command.is_undo and INDEX in run.app.written:
        return  # members are put back as well as keys
    blurring = {*UNDO_CHANGES, set_own_ttls, take_keys_out_of_the_index}
    copies = len(run.app.moved_from) if command.is_undo else 0  # see Restore.wrong_keys
    if command.is_repeatable and not faults & blurring and changed > handled + copies:
        yield "changed", f"is {changed}, and {handled} keys changed"
    if faults <= KEEP_THE_SCAN and matched > command.most_matches():
        yield "matched", f"is {matched}, of {command.most_matches()} keys that can match"
