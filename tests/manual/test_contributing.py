"""The steps for a new command and a new filter work as they stand, on a copy of the package."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import keysweep


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(Path(keysweep.__file__).parent, tmp_path / "copy" / "keysweep")


def run(package, *arguments, code=0):
    command = [sys.executable, "-m", "keysweep", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    return done.stderr if code == 2 else done.stdout


def add_before(path, line, text):
    assert line in path.read_text()
    path.write_text(path.read_text().replace(line, text + line, 1))


def add_touch(package):
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    path = package / "operations/touch.py"
    path.write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    return path


def test_a_new_command_has_help_plans_and_safe_defaults(server, package, tmp_path):
    add_touch(package)
    server.fill(k=100, other=5)
    target, plan = ("-u", server.url), tmp_path / "plan.toml"
    assert "Mark keys as just used" in run(package, "--help")
    run(package, "touch", "*", "-y", *target, code=2)
    run(package, "touch", "k:*", "--no-ttl", "-y", *target, code=2)
    run(package, "touch", "k:*", "--plan", plan, *target)
    assert "touch" not in server.calls()
    assert json.loads(run(package, "apply", plan, "-y", "--json", *target))["changed"] == 100


def add_filter(package, declaration, test=None):
    """One that is named `new`."""
    conditions = package / "keys/conditions.py"
    add_before(conditions, "    listed_in: Listing", f"    new: Any = _filter({declaration})\n")
    add_before(package / "keys/selection.py", "        keys_from: Keys", "        new=None,\n")
    if test:
        line = f"    or (filter.new and {test})\n"
        add_before(package / "client/lua/conditions.lua", "  then return 'f' end", line)


@pytest.mark.parametrize("text", ["a b", "1", '"%41 no_ttl=é'])
def test_a_new_filter_gets_its_exact_text(server, package, tmp_path, text):
    if server.version < (7, 2):
        pytest.skip("a script may look at keys only with CLIENT NO-TOUCH")
    test = "redis.call('GET', key) ~= filter.new"
    add_filter(package, 'Text("new", "TEXT", "Only so."), "as {}"', test)
    server.redis.mset({"k:1": text, "k:other": "a"})
    selected, plan = ("k:*", "--new", text, "-u", server.url), tmp_path / "plan.toml"
    assert "--new TEXT" in run(package, "delete", "--help")
    assert run(package, "scan", *selected).split() == ["k:1"]
    run(package, "delete", *selected, "--backup", tmp_path / "undo", "--plan", plan)
    run(package, "apply", plan, "-y", "-u", server.url)
    assert server.keys() == {b"k:other"}


@pytest.mark.parametrize(
    ("declaration", "test", "why"),
    [
        ('Size("new", "SIZE"), "over {}", "size"', None, "has no test"),
        ('Keys("new", "MEMBER"), "with {}"', "false", "takes one number, text or flag"),
    ],
)
def test_a_filter_that_the_script_cannot_judge_is_refused(server, package, declaration, test, why):
    add_filter(package, declaration, test)
    server.fill(k=5)
    assert why in run(package, "delete", "k:*", "--new", 9999, "-y", "-u", server.url, code=2)
    assert len(server.keys()) == 5


def test_a_new_command_offers_no_backup(server, package):
    path = add_touch(package)
    source = path.read_text().replace("(Change)", "(FilteredChange)")
    path.write_text(source.replace("actions(self, node: Node)", "changing(self, *_)"))
    add_before(path, "\n\ndef touch", "from keysweep.sweep.filtered import FilteredChange\n")
    assert "--backup FILE" not in run(package, "touch", "--help")
    refusal = run(package, "touch", "k:*", "--idle-over", "1d", "-y", "-u", server.url, code=2)
    assert "--trust-idle-time" in refusal
    assert "backup" not in refusal


def test_a_new_command_resumes_only_with_the_same_options(server, package):
    path = add_touch(package)
    add_before(path, "\n\ndef touch", "from keysweep.spec.kinds import Count\n")
    add_before(path, "    wording =", '    options = (Count("keep", "N"),)\n')
    server.fill(k=3000)
    touch = ("touch", "k:*", "-y", "--json", "-u", server.url, "--keep")
    run(package, *touch, 15, "--max-keys", 1500, code=3)
    assert not json.loads(run(package, *touch, 2, "--resume"))["resumed"]
    assert json.loads(run(package, *touch, 15, "--resume"))["resumed"]
