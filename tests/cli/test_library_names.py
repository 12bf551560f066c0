"""An error names flags on the command line, and the library's arguments everywhere else."""

import ast
import re
from pathlib import Path

import pytest

import keysweep
from keysweep.errors import LIBRARY_NAMES, RefusedError
from rig import one_line

PACKAGE = Path(keysweep.__file__).parent
ONLY_ON_THE_COMMAND_LINE = ("cli/", "lab/", "django/management/")
FLAG = re.compile(r"(?<![\w-])(?:--[a-z][a-z-]*|-[a-z]\b)")
# Of redis-cli, head, tail, cut and jq.
OTHER_PROGRAMS_FLAGS = {"--raw", "--bigkeys", "--memkeys", "--hotkeys", "-c", "-f", "-r", "-v"}


def strings_in(path):
    """All but the docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    return [value for value in constants if isinstance(value, str)]


def test_every_flag_in_a_message_has_a_library_name():
    phrases = "|".join(map(re.escape, sorted(LIBRARY_NAMES, key=len, reverse=True)))
    missing = {
        (path.name, flag)
        for path in PACKAGE.rglob("*.py")
        if not str(path.relative_to(PACKAGE)).startswith(ONLY_ON_THE_COMMAND_LINE)
        for text in strings_in(path)
        for flag in FLAG.findall(re.sub(rf"(?<![\w-])(?:{phrases})(?![\w-])", "", text))
        if flag not in OTHER_PROGRAMS_FLAGS
    }
    assert missing == set(), "add them to LIBRARY_NAMES in errors.py"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("give the name on it with --sni", "give the name on it with `Tls(sni=...)`"),
        ("choose one with -n.", "choose one with `db`."),
        ("with --ttl-over, not --ttl", "with `ttl_over`, not `ttl`"),
        ("a replica (--scan-on replica)", 'a replica (`scan_on="replica"`)'),
        ("`keysweep guard` lists them", "`keysweep.guard` lists them"),
        ("keysweep scans /tmp/a--all, as redis-cli --raw does", None),
        ("make one with `keysweep audit --json > FILE`", None),
    ],
)
def test_flags_become_arguments(written, shown):
    error = RefusedError(written)
    assert (str(error), error.args[0]) == (shown or written, written)
    assert str(RefusedError(f"{error}")) == str(error)  # as when one error quotes another


def test_the_same_refusal_from_the_library_and_the_command_line(server):
    with pytest.raises(RefusedError, match=r"^`max_latency` "):
        keysweep.Pace(max_latency=60)
    complaint = one_line("scan", "-u", server.url, "--max-latency", "60s", code=2)
    assert complaint.startswith("keysweep: --max-latency ")
