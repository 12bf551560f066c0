"""Memory stays flat in bytes too: when keys are very long, or a backup holds each key twice."""

import subprocess
import sys

import pytest

import keysweep
from rig import KEYSWEEP

pytestmark = pytest.mark.slow

# In a small process of its own, since a child inherits the peak of the one that starts it.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def peak_mb(*arguments):
    command = [sys.executable, "-c", MEASURE, *KEYSWEEP, *map(str, arguments)]
    return int(subprocess.check_output(command)) / (1e6 if sys.platform == "darwin" else 1e3)


@pytest.mark.parametrize(
    "command",
    [
        ["scan"],
        ["audit"],
        ["audit", "--full"],
        pytest.param(["delete", "--yes"], marks=pytest.mark.promise(8)),
        ["delete", "--dry-run"],
    ],
    ids=" ".join,
)
def test_long_keys(server, command):
    server.put("k:short")
    usual = peak_mb(*command, "k:*", "-u", server.url)
    for n in range(0, 2000, 100):
        server.put(*(b"k:%d" % each + b"x" * 50_000 for each in range(n, n + 100)))  # 100 MB in all
    assert peak_mb(*command, "k:*", "-u", server.url) < usual + 70


def test_keys_that_are_big_because_of_their_names(server):
    for n in range(100):
        server.put(b"k:%d" % n + b"x" * 1_000_000)
    assert peak_mb("delete", "k:*", "--dry-run", "-u", server.url) < 170


def test_a_backup_that_holds_each_key_twice(server, tmp_path):
    peaks, fast = [], keysweep.Pace(max_load=100, max_latency=0.02)
    for _ in range(2):
        server.fill(k=100_000)
        keysweep.delete(server.url, "k:*", backup=tmp_path / "undo", resume=True, pace=fast)
        peaks.append(peak_mb("restore", tmp_path / "undo", "k:7", "--yes", "-u", server.url))
    assert peaks[1] < peaks[0] + 20
