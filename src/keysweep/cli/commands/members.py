import sys

from keysweep.cli.command import COUNT
from keysweep.cli.runs import command_of, read_spec, run_change, run_listing
from keysweep.errors import RefusedError
from keysweep.operations.members import DeleteMembers, ListMembers
from keysweep.spec import options as opt
from keysweep.spec.kinds import Flag, Given

_DELETE = Flag("delete", help="Delete the selected members, instead of listing them.")


def _run(given: Given) -> int:
    if given["keys"] and given["key"] is not None:  # then the first word is a pattern too
        given = {**given, "key": None, "patterns": [given["key"], *given["patterns"]]}
    if given["members_from"] == "-":
        given = {**given, "members_from": sys.stdin.buffer if sys.stdin else []}
    if given["delete"]:
        if given["count"]:
            raise RefusedError(
                "--count does not go with --delete; to count what --delete would remove, use "
                "--dry-run"
            )
        if given["expect_none"]:
            raise opt.EXPECT_NONE.refusal("is for a listing; run it afterwards, without --delete")
        return run_change(read_spec(DeleteMembers, given), given)
    for option in (opt.BACKUP, opt.PLAN, opt.MAX_MATCHES):
        if given[option.name] is not None:
            raise option.refusal("is for a change; add --delete, or drop it")
    return run_listing(read_spec(ListMembers, given), given)


command = command_of(DeleteMembers, _run, [COUNT, opt.EXPECT_NONE, _DELETE], shown_as=ListMembers)
