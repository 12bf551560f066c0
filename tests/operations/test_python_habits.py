"""Results, durations and logging as Python programs expect them."""

import json
import logging
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest

import keysweep
from bench.servers import until
from keysweep import Hooks, IncompleteError, Pace, RefusedError
from keysweep.storage import run_records
from rig import cli


def test_a_result_is_true_only_if_it_is_complete(server):
    server.fill(k=10)
    stopped = keysweep.delete(server.url, "k:*", pace=Pace(max_keys=3))
    assert not stopped
    with pytest.raises(IncompleteError, match="`max_keys` was reached") as raised:
        stopped.raise_for_status()
    assert raised.value.result is stopped
    done = keysweep.delete(server.url, "k:*")
    assert done
    assert done.raise_for_status() is done
    printed = json.loads(cli("delete", "k:*", "-y", "--json", "-u", server.url).stdout)
    assert json.loads(json.dumps(done.to_dict())) == done.to_dict()
    assert set(done.to_dict()) == set(printed)


def test_a_timedelta_goes_wherever_a_duration_does(server):
    server.fill(k=10)
    minute = timedelta(minutes=1)
    pace = Pace(max_latency=timedelta(milliseconds=2), max_time=minute, max_stall=minute)
    assert pace == Pace(max_latency=0.002, max_time=60, max_stall=60)
    keysweep.expire(server.url, "k:*", ttl=60 * minute, spread=minute, pace=pace)
    assert all(3500 < server.redis.ttl(key) <= 3660 for key in server.keys("k:*"))
    with pytest.raises(RefusedError):
        Pace(rate=minute)


def test_the_log_has_masked_keys_and_no_password(server, caplog):
    token = "9f86d081884c7d659a2feaa0c55ad015"
    server.put(f"session:{token}", f"session:{token}:cart")
    caplog.set_level(logging.DEBUG, "keysweep")
    url = server.user("~* +@all")
    keysweep.delete(url, f"session:{token}*", pace=Pace(max_keys=1))
    keysweep.delete(url, keysweep.Selection(prefix=f"session:{token}", value_lacks="hunter"))
    assert [each.levelname for each in caplog.records] == ["DEBUG", "WARNING", "DEBUG", "INFO"]
    assert "hunter" not in caplog.text
    assert f"in db 0 of {server.address}: complete" in caplog.text
    assert ("session:" in caplog.text, token in caplog.text, ":pw" in caplog.text) == (
        True,
        False,
        False,
    )
    begun, stopped = map(vars, caplog.records[:2])
    fields = ("operation", "status", "changed", "target", "db", "dry_run")
    values = [stopped[f"keysweep_{name}"] for name in fields]
    assert values == ["delete", "incomplete", 1, server.address, 0, False]
    assert begun["keysweep_selection"] == stopped["keysweep_selection"]
    assert not re.search(f"{token}|hunter|:pw", str([*map(vars, caplog.records)]))


def test_a_repr_is_short(server):
    server.fill(k=10)
    stopped = keysweep.delete(server.url, "k:*", pace=Pace(max_keys=3))
    assert re.fullmatch(r"<Result: incomplete, .*3 changed.*`max_keys`.*>", repr(stopped))
    assert "7 would change" in repr(keysweep.delete(server.url, "k:*", dry_run=True))
    audit = keysweep.audit(server.url)
    assert re.fullmatch(r"<Audit: complete, 7 matched.{0,40}>", repr(audit))
    assert len(repr(replace(stopped, reason="why " * 500))) < 200


def test_nothing_is_printed_unless_logging_is_set_up(server):
    server.fill(k=2)
    code = (
        f"import keysweep as k; assert not k.delete('{server.url}', 'k:*', pace=k.Pace(max_keys=1))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""


def test_a_short_call_writes_no_file(server, state_dir):
    def call_within_a_second():
        shutil.rmtree(state_dir, ignore_errors=True)
        server.fill(k=1000)
        started_at = time.monotonic()
        result = keysweep.delete(server.url, "k:*")
        return time.monotonic() - started_at < 1 and [result]

    (result,) = until(call_within_a_second)  # a loaded machine can make a call a long one
    assert (result.changed, result.run, result.notes, state_dir.exists()) == (1000, None, (), False)


def test_long_calls_are_recorded_and_do_not_refuse_each_other(server, state_dir):
    server.fill(k=3000)
    steering = keysweep.Steering()
    with ThreadPoolExecutor() as pool:
        slowly = {"pace": Pace(rate=50), "hooks": Hooks(steering=steering)}
        first = pool.submit(keysweep.delete, server.url, "k:*", **slowly)
        until(lambda: list(state_dir.glob("*.json")))
        second = keysweep.delete(server.url, "k:*", pace=Pace(rate=1500))  # for two seconds
        steering.set(rate=None)
    assert (first.result().status, second.status) == ("complete", "complete")
    assert set(run_records.all_ids()) == {first.result().run, second.run}
