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
    return done.stdout


def add_before(path, line, text):
    assert line in path.read_text()
    path.write_text(path.read_text().replace(line, text + line, 1))


def test_a_new_command_has_help_plans_and_safe_defaults(server, package, tmp_path):
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    (package / "operations/touch.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    server.fill(k=100, other=5)
    target, plan = ("-u", server.url), tmp_path / "plan.toml"
    assert "Mark keys as just used" in run(package, "--help")
    run(package, "touch", "*", "-y", *target, code=2)
    run(package, "touch", "k:*", "--no-ttl", "-y", *target, code=2)
    run(package, "touch", "k:*", "--plan", plan, *target)
    assert "touch" not in server.calls()
    assert json.loads(run(package, "apply", plan, "-y", "--json", *target))["changed"] == 100


def test_a_new_filter_takes_two_files(server, package, tmp_path):
    if server.version < (7, 2):
        pytest.skip("a script may look at keys only with CLIENT NO-TOUCH")
    field = '    encoding: str | None = _filter(Text("encoding", "NAME", "Only so."), "as {}")\n'
    test = "    or (filter.encoding and redis.call('OBJECT', 'ENCODING', key) ~= filter.encoding)\n"
    add_before(package / "keys/conditions.py", "    is_absent: bool", field)
    add_before(package / "client/lua/conditions.lua", "  then return 'f' end", test)
    server.redis.mset({"k:1": 1, "k:2": 2, "k:text": "x"})
    selected, plan = ("k:*", "--encoding", "int", "-u", server.url), tmp_path / "plan.toml"
    assert "--encoding NAME" in run(package, "delete", "--help")
    assert sorted(run(package, "scan", *selected).split()) == ["k:1", "k:2"]
    run(package, "delete", *selected, "--backup", tmp_path / "undo", "--plan", plan)
    assert 'encoding = "int"' in plan.read_text()
    run(package, "apply", plan, "-y", "-u", server.url)
    assert server.keys() == {b"k:text"}
