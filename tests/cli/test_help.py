"""The help, completion and option parsing. None of it needs a server."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from keysweep.cli.command import summaries
from keysweep.cli.main import load_command
from rig import cli, one_line


def test_the_version():
    assert cli("--version").stdout.startswith("keysweep 0.")


def test_no_arguments_prints_the_help():
    text = cli(code=2).stderr
    assert text == cli("--help").stdout
    assert re.findall(r"(?m)^  ([a-z]+)  ", text) == list(summaries())


def test_the_help_imports_no_command():
    program = (
        "import atexit, sys; from keysweep.cli.main import main\n"
        "atexit.register(lambda: print(*sys.modules)); main()"
    )
    output = subprocess.check_output([sys.executable, "-c", program, "--help"], text=True)
    loaded = output.splitlines()[-1].split()
    assert "click" in loaded
    assert [m for m in loaded if m.startswith(("redis", "keysweep.cli.commands."))] == []


@pytest.mark.parametrize("name", summaries())
def test_a_help_opens_with_examples_lists_each_option_once_and_fits_80_columns(name):
    command = load_command(name)
    text = cli(name, "--help", env=os.environ | {"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert text.index("Examples:") < text.index("Common options:")
    listed = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", text)
    flags = [flag for option in command.params for flag in option.opts if flag.startswith("--")]
    assert sorted(listed) == sorted(flags)
    assert len(command.examples) in (2, 3)
    for example in command.examples.values():
        _, shown, *arguments = shlex.split(example.partition(" > ")[0])
        load_command(shown).make_context(shown, arguments)  # parsed, not run


def test_a_misspelt_command_gets_a_suggestion():
    assert "Did you mean 'delete'?" in one_line("delte", code=2)


@pytest.mark.parametrize(
    "flag",
    ["-u", "-h", "-p", "-s", "-n", "--regex", "--type", "--keys-from", "--index", "--policy"],
)
def test_an_option_is_refused_twice_unless_it_says_the_same(flag):
    assert f"{flag} can be given only once" in one_line("delete", flag, 1, flag, 2, code=2)
    load_command("delete").make_context("delete", [flag, "1", flag, "1"])


def test_a_password_and_a_prefix_may_be_empty():
    given = load_command("delete").make_context("delete", ["-a", "", "--prefix="]).params
    assert (given["password"], given["prefix"]) == ("", ("",))


@pytest.mark.parametrize(
    ("typed", "offered"), [("del", "delete"), ("delete -n 1 -n 2 --user '' --dr", "--dry-run")]
)
def test_completion(typed, offered):
    asking = {
        "_KEYSWEEP_COMPLETE": "bash_complete",
        "COMP_WORDS": f"keysweep {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert cli(env=os.environ | asking).stdout == f"plain,{offered}\n"


@pytest.mark.parametrize(("shell", "start_files"), [("bash", 1), ("zsh", 1), ("fish", 0)])
def test_installing_completion_twice_adds_one_line(tmp_path, shell, start_files):
    environment = os.environ | {"HOME": str(tmp_path), "SHELL": f"/bin/{shell}"}
    for _ in range(2):
        said = cli("--install-completion", env=environment).stdout
    (script,) = [path for path in tmp_path.rglob("*keysweep*") if str(path) in said]
    assert f"_KEYSWEEP_COMPLETE={shell}_complete" in script.read_text()
    lines = [path.read_text().strip().splitlines() for path in tmp_path.glob(".*rc")]
    assert list(map(len, lines)) == [1] * start_files


def test_completion_for_another_shell_is_refused():
    assert "SHELL" in one_line("--show-completion", code=2, env=os.environ | {"SHELL": "/bin/csh"})
