"""Kvrocks speaks the protocol, but ignores SELECT and has a SCAN that can miss keys."""

import os

import pytest

import keysweep
from keysweep import Pace
from keysweep.client.throwaway import Throwaway
from rig import cli, cli_json, one_line

pytestmark = pytest.mark.kvrocks
COUNT = 30_000


class Kvrocks(Throwaway):
    def start(self):
        settings = f"port {self.port}\nbind 127.0.0.1\ndir {self.folder}\nlog-dir stdout\n"
        (self.folder / "kvrocks.conf").write_text(settings)
        super().start("-c", "kvrocks.conf")

    def fill(self, prefix, count):
        for first in range(0, count, 1000):
            names = (f"{prefix}:{n}" for n in range(first, min(count, first + 1000)))
            self.call("MSET", *(word for name in names for word in (name, "x")))

    def keys(self):
        return set(self.call("KEYS", "*"))


@pytest.fixture
def kvrocks(stack, tmp_path):
    launcher = tmp_path / "kvrocks"  # drops Redis's configuration file from the arguments
    launcher.write_text(f'#!/bin/sh\nshift\nexec "{os.environ["KEYSWEEP_TEST_KVROCKS"]}" "$@"\n')
    launcher.chmod(0o700)
    return stack.enter_context(Kvrocks(str(launcher)))


def test_another_database_than_0_is_refused(kvrocks):
    kvrocks.fill("k", 3)
    assert "ignores SELECT" in one_line("delete", "k:*", "-y", "-u", kvrocks.url, "-n", 3, code=2)
    assert len(kvrocks.keys()) == 3


def test_it_is_scanned_until_a_pass_finds_nothing(kvrocks):
    kvrocks.fill("k", COUNT)
    kvrocks.fill("other", 100)
    result = cli_json("delete", "k:*", "-y", "-u", kvrocks.url)
    assert (len(kvrocks.keys()), result["changed"]) == (100, COUNT)
    assert result["passes"] > 1


def test_listings_ttls_and_resumed_runs_count_each_key_once(kvrocks):
    kvrocks.fill("k", 2000)
    assert sorted(keysweep.scan(kvrocks.url)) == sorted(kvrocks.keys())
    assert cli("scan", "--count", "-u", kvrocks.url).stdout == "2000\n"
    result = keysweep.expire(kvrocks.url, "k:*", ttl=5000, when="always")
    assert (result.status, result.matched) == ("complete", 2000)
    keysweep.delete(kvrocks.url, "k:*", pace=Pace(max_keys=500))
    assert keysweep.delete(kvrocks.url, "k:*", resume=True).changed == 1500
    assert kvrocks.keys() == set()


def test_sizes_are_not_trusted(kvrocks):
    """It reports none for a JSON document, which would then pass as small or as gone."""
    kvrocks.call("JSON.SET", "k:1", "$", '"%s"' % ("x" * 5000))
    command = ["delete", "k:*", "--larger-than", "1kb", "-y", "-u", kvrocks.url]
    assert "may report no size" in one_line(*command, code=2)
    assert not keysweep.audit(kvrocks.url).has_sizes
