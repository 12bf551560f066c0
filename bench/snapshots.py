"""An audit of an RDB file, against rdbtools' memory report."""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from bench.harness import KEYSWEEP, Setup, report_target, run
from keysweep.client.throwaway import Throwaway
from keysweep.lab.workload import fill, set_expiry_times

_GET_SERVER = Path(__file__).parents[1] / "scripts" / "get-server"


def snapshot(setup: Setup) -> None:
    """The file is from Redis 6.2, the last whose files rdbtools reads."""
    half, old = setup.keys // 8, run(f"{_GET_SERVER} redis-server=6.2").strip()
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "dump.rdb")
        with Throwaway(old, f"dir {folder}") as server:
            fill(server, "session:", half)
            set_expiry_times(server, "session:", half, 3600, 3600)
            fill(server, "user:", half)
            server.call("SAVE")
        run(f"{sys.executable} -m venv {folder}/env")
        run(f"{folder}/env/bin/pip install --quiet rdbtools python-lzf")
        ours, theirs = [], []
        for _ in range(setup.runs):
            began = time.monotonic()
            report = run(f"{KEYSWEEP} audit --json --snapshot {dump} --server {setup.program}")
            between = time.monotonic()
            run(f"{folder}/env/bin/rdb -c memory {dump} -f {folder}/memory.csv")
            ours.append(between - began)
            theirs.append(time.monotonic() - between)
            if json.loads(report)["tree"]["keys"] != 2 * half:
                raise SystemExit("the audit has miscounted")
    print(f"{2 * half:,} keys: keysweep {median(ours):.1f} s, rdbtools {median(theirs):.1f} s\n")
    ratio = median(theirs) / median(ours)
    report_target("speed against rdbtools", f"{ratio:.2f}x", "at least 3x", ratio >= 3)
