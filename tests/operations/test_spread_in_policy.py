"""Spreading expiry times never takes a key past its policy's max_ttl."""

import time

import pytest

from rig import cli

DAY_S = 86_400
POLICY = """version = 1
[[rule]]
match = "k:*"
except = ["k:7*"]
max_ttl = "30d"
[[rule]]
match = "k:*"
max_ttl = "90d"
"""


@pytest.mark.parametrize(
    "options",
    [
        "--ttl 30d",
        "--ttl 30d --spread 1d --backup undo",
        "--ttl 29d --spread 20d",
        "--at {soon} --spread 1h",
    ],
)
def test_the_spread_ends_at_the_policys_limit(server, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.toml").write_text(POLICY)
    server.fill(k=2000)
    start = ["k:*", "--policy", "policy.toml", "-u", server.url]
    began_s = time.time()
    options = options.format(soon=int(began_s) + 30 * DAY_S - 60)
    shown = cli("expire", *start, *options.split(), "-y").stderr
    cli("check", *start)
    assert "max_ttl" in shown
    times = server.expiry_times()
    bound = [at_ms for key, at_ms in times.items() if not key.startswith(b"k:7")]
    free = [at_ms for key, at_ms in times.items() if key.startswith(b"k:7")]
    assert min(bound) / 1000 > began_s + 26 * DAY_S
    assert len(set(bound)) > 500
    assert max(free) > max(bound)
