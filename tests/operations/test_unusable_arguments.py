"""A call refuses an argument that it would otherwise ignore or misread."""

import asyncio

import pytest

import keysweep
from keysweep import Hooks, RefusedError

REFUSALS = (RefusedError, TypeError)


@pytest.fixture
def looks(server, tmp_path):
    (policy := tmp_path / "policy.toml").write_text('version = 1\nnamespaces = ["k"]')
    return [
        lambda **options: keysweep.scan(server.url, **options).count(),
        lambda **options: keysweep.members(server.url, "k", **options).count(),
        lambda **options: keysweep.audit(server.url, **options),
        lambda **options: keysweep.check(server.url, policy, **options),
        lambda **options: asyncio.run(keysweep.aio.audit(server.url, **options)),
    ]


def test_a_call_that_only_looks_takes_no_option_of_a_change(looks):
    unusable = {"policy": "/nonexistent", "resume": True, "dry_run": True, "plan": "plan.toml"}
    unusable |= {"max_matches": 1, "note": "why", "trust_idle_time": True, "applied": None}
    for look in looks:
        for name, value in unusable.items():
            with pytest.raises(TypeError, match=name):
                look(**{name: value})


def test_a_call_that_only_looks_takes_no_hook_that_it_would_never_call(looks):
    for look in looks:
        for name in ("confirm", "on_preview"):
            with pytest.raises(RefusedError, match=name):
                look(hooks=Hooks(**{name: lambda preview: False}))


@pytest.mark.parametrize(
    "options",
    [
        {"pace": {}},
        {"pace": 0},
        {"hooks": {}},
        {"until_clean": "false"},
        {"applied": False},
    ],
    ids=str,
)
def test_a_change_refuses_a_value_of_the_wrong_type(server, options):
    server.put("k:1")
    with pytest.raises(REFUSALS, match=next(iter(options))):
        keysweep.delete(server.url, "k:*", **options)
    assert server.keys() == {b"k:1"}


@pytest.mark.parametrize("name", ["full", "show_keys", "suggest_policy"])
def test_the_text_false_is_no_flag_of_an_audit(server, name):
    with pytest.raises(RefusedError, match=name):
        keysweep.audit(server.url, **{name: "false"})


@pytest.mark.parametrize(
    "name", ["on_preview", "confirm", "on_progress", "cancel", "steering", "record"]
)
def test_a_hook_of_the_wrong_type_is_refused(name):
    with pytest.raises(RefusedError, match=name):
        Hooks(**{name: ""})


def test_a_backups_listing_refuses_the_hooks_that_it_lacks(tmp_path):
    with pytest.raises(RefusedError, match="on_progress"):
        keysweep.list_backup(tmp_path / "undo.ksb", hooks=Hooks(on_progress=print))
