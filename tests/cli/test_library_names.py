"""A message names flags on the command line, and the library's arguments everywhere else."""

import ast
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import keysweep
from keysweep import Pace, RefusedError, Selection
from keysweep.keys.selection import SELECTION
from keysweep.operations import all_operations
from rig import one_line

PACKAGE = Path(keysweep.__file__).parent
# Findings and suggested policies speak of commands for a shell, in the library too.
FOR_A_SHELL = re.compile(r"cli/|lab/|django/management/|spec/|analysis/(findings/|comm|requ|sugg)")
FLAG = re.compile(r"(?<![\w-])(?<!ulimit )(?:--[a-z][a-z-]*|-[nu]\b)")
# Of redis-cli; and what only the command line writes.
ALWAYS_FLAGS = {"--raw", "--bigkeys", "--memkeys", "--hotkeys", "--json"}
ALWAYS_FLAGS |= {"--rdb", "--version", "--loadmodule", "--databases"}  # and of redis-server


def messages_in(node):
    """The strings inside functions, but for docstrings and those that are for one reader."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or getattr(getattr(node, "func", None), "id", "") in ("spelt", "Wording"):
        return
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from messages_in(child)


def test_no_message_of_the_library_spells_a_flag():
    spelt_out = {
        (path.name, flag)
        for path in PACKAGE.rglob("*.py")
        if not FOR_A_SHELL.match(str(path.relative_to(PACKAGE)))
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef)
        for text in messages_in(function)
        for flag in FLAG.findall(text)
        if flag not in ALWAYS_FLAGS
    }
    assert spelt_out == set(), "write {opt.NAME} in its place"


def test_no_message_is_spelt_before_its_reader_is_known():
    program = (
        "import pkgutil, keysweep.spec.spelling as spelling\n"
        "del spelling.Reader.is_at_shell, spelling.reader.is_at_shell\n"
        "for each in pkgutil.walk_packages(keysweep.__path__, 'keysweep.'):\n"
        "    each.name.endswith('__main__') or __import__(each.name)"
    )
    subprocess.run([sys.executable, "-c", f"import keysweep\n{program}"], check=True)


def test_the_same_refusal_from_the_library_and_the_command_line(server):
    with pytest.raises(RefusedError, match=r"^`max_latency` "):
        Pace(max_latency=60)
    complaint = one_line("scan", "-u", server.url, "--max-latency", "60s", code=2)
    assert complaint.startswith("keysweep: --max-latency ")


def test_a_reason_names_the_argument(server):
    server.fill(k=100)
    assert (
        "`max_keys` was reached" in keysweep.delete(server.url, "k:*", pace=Pace(max_keys=5)).reason
    )


def test_a_key_that_looks_like_a_flag_stays_as_it_is(server):
    server.redis.set("a --all b", 1)
    with pytest.raises(RefusedError, match=r"^a --all b is a string"):
        keysweep.delete_members(server.url, "a --all b", "x*")


def arguments_of(call):
    """Each with its default, and those that `**options` stands for."""
    found = {}
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            (typed,) = typing.get_args(parameter.annotation)
            found |= dict.fromkeys(typed.__optional_keys__, inspect.Parameter.empty)
        else:
            found[name] = parameter.default
    return found


@pytest.mark.parametrize("name", sorted(all_operations()))
def test_a_call_has_the_arguments_that_its_operation_declares(name):
    operation, found = all_operations()[name], arguments_of(getattr(keysweep, name))
    declared = {o.name: o.default for o in (*operation.options, *operation.shared_options)}
    assert found.keys() - {"target", "targets", "selection", "pace", "hooks"} == declared.keys()
    assert all(found[name] in (inspect.Parameter.empty, declared[name]) for name in declared)
    assert hasattr(keysweep.aio, name)


def test_a_selection_has_the_declared_arguments():
    assert arguments_of(Selection).keys() - {"where"} == {option.name for option in SELECTION}
