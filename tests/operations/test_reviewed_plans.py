"""What `apply` does is what the reviewer of the plan has read."""

import hashlib
import random
import re
from datetime import UTC, datetime, timedelta

import pytest

import keysweep
from keysweep import Hooks, Pace, RefusedError, Selection, Steering
from rig import Midway, cli, cli_json, one_line

SLOW = pytest.mark.slow


@pytest.fixture
def plan(tmp_path):
    return tmp_path / "plan.toml"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def numbered(prefix, count):
    return [f"{prefix}:{n}" for n in range(count)]


@pytest.mark.parametrize(
    ("planned", "new", "shape"),
    [
        (numbered("old:page", 1000), numbered("old:ledger", 200), "old:ledger:<int>"),
        pytest.param(numbered("old:page", 30_000), ["old:pay:1"], "old:pay:<int>", marks=SLOW),
        ([*numbered("old:page", 50), "old:page:index"], ["old:ledger:1"], "old:ledger:<int>"),
        (numbered("old:page", 50), ["old:page:1:owner"], "old:page:<int>:owner"),
        (["other"], ["old:page:1"], "old:page:<int>"),
    ],
    ids=["many", "one among more than a preview keeps", "beside a lone key", "longer", "first"],
)
def test_keys_of_a_new_shape_are_refused(server, plan, planned, new, shape):
    server.put(*planned)
    keysweep.delete(server.url, "old:*", plan=plan)
    server.put(*new)
    assert shape in cli("apply", plan, "--yes", "-u", server.url, code=2).stderr
    assert server.redis.dbsize() == len(planned) + len(new)


@SLOW
def test_rare_and_lone_keys_that_were_there_are_no_new_shape(server, plan):
    words = ("ay", "ort", "in", "ool", "ost", "ush", "ath", "art", "ack", "ick", "ump", "eer")
    rare = [f"old:p{word}:1" for word in words]
    server.put(*numbered("old:page", 30_000), *rare[:5], "old:page:alice:cart", b"old:\xff")
    server.put(*(key.replace("old", "old:x") + f":{n}" for key in rare for n in range(9)))
    keysweep.delete(server.url, "old:*", plan=plan)
    assert "alice" not in plan.read_text()
    server.put("old:page:777777")
    assert (keysweep.apply(server.url, plan).status, server.keys()) == ("complete", set())


def test_a_reviewer_can_list_a_new_shape(server, plan):
    server.put(*numbered("old:page", 50))
    keysweep.delete(server.url, "old:*", plan=plan)
    server.put("old:ledger:1")
    plan.write_text(plan.read_text() + 'shapes."old:ledger:<int>" = 1\n')
    assert keysweep.apply(server.url, plan).changed == 51


@SLOW
def test_a_sampled_plan_refuses_only_what_its_sample_could_not_have_missed(server, plan):
    server.fill(**{"old:page": 20_000, "other": 300_000})
    keysweep.delete(server.url, "old:*", plan=plan)
    assert "estimated = true" in plan.read_text()
    server.put(*numbered("old:rare", 3))
    assert keysweep.apply(server.url, plan, dry_run=True).would_change == 20_003
    server.put(*numbered("old:ledger", 1000))
    with pytest.raises(RefusedError, match="old:ledger:<int>"):
        keysweep.apply(server.url, plan)


def test_steering_from_before_the_run_cannot_lift_the_pace(server, plan):
    server.fill(k=10)
    keysweep.delete(server.url, "k:*", plan=plan, pace=Pace(rate=1000, max_keys=4))
    steering = Steering()
    steering.set(rate=None, max_keys=None, max_load=50)
    assert keysweep.apply(server.url, plan, hooks=Hooks(steering=steering)).changed == 4
    pace = cli_json("runs", "show")["pace"]
    assert (pace["rate"], pace["max_load"]) == (1000, 50)


def drawn_call(draw, folder):
    """A call that changes keys, with arguments in each of the forms that the library takes."""

    def some(**choices):
        return {name: draw.choice(each) for name, each in choices.items() if draw.random() < 0.35}

    times = [90, 1.5, 0.0015, 86_400.25, timedelta(days=400, milliseconds=1), 333.333333]
    texts = ["k:1", b"k:\xff", '"k"', " k", "k\n", "é", "a = [\n    1,\n]", ["k:2", b"\x00"]]
    pace = some(
        max_latency=[0.0005, timedelta(milliseconds=2), 1 / 300],
        max_load=[50, 99.5],
        rate=[10_000, 1e5 / 3],
        max_keys=[1000, 1e3],
        max_time=[90, 1000 / 3],
        max_stall=times[:1] + times[3:],
    )
    options = {"pace": Pace(**pace)} | some(
        note=["OPS-1", 'a "b"\n\x1b', "é", "[\n    1,\n]"],
        max_matches=[1000],
        policy=[folder / "policy.toml", "policy.toml"],
        missing_ok=[True, False],
    )
    by_name = some(exclude=texts, prefix=["k:", b"k\xfe"], regex=["k", re.compile(b"K", re.I)])
    filters = some(type=["string"], larger_than=[1, 5], ttl_over=[0, *times])
    source = draw.choice(
        [{}, {}, {"keys_from": "keys.txt"}, {"keys_from": folder / "keys.csv", "column": 1}]
    )
    selection = Selection("k:*", **by_name, **filters, **source)
    backup = some(backup=["undo", folder / "un do", "é.ksb"])
    many = backup | some(all_dbs=[True, False])
    moments = [datetime(2090, 1, 2, 3, 4, 5, 678_000, tzinfo=UTC), 4e9, 4_000_000_000]
    expiry = draw.choice([{"ttl": draw.choice(times)}, {"at": draw.choice(moments)}])
    expiry |= {"when": draw.choice(["xx", "gt", "lt", "xx gt", "xx lt", "always"])}
    goal = some(until_memory=[9_000_000, 10**12, 9_000_001, "2GB", "1.5 GiB"])
    call, arguments = draw.choice(
        [
            (keysweep.delete, {"selection": selection, **many, **goal}),
            (keysweep.delete, {"selection": selection, **goal}),
            (keysweep.delete, {"selection": "k:*", "until_clean": True, **many}),
            (keysweep.expire, {"selection": selection, **many, **expiry, "spread": 0}),
            (keysweep.expire, {"selection": "k:*", "ttl": 90, **some(spread=["auto", *times])}),
            (keysweep.persist, {"selection": selection, **many}),
            (keysweep.delete_members, {"key": b"set \xff", "selection": "a*", **backup}),
            (keysweep.restore, {"backup": "saved", **some(replace=[True, False])}),
        ]
    )
    return call, arguments | options


def test_every_argument_survives_a_plan(server, plan, tmp_path, monkeypatch):
    """`apply` makes the very call that wrote the plan."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy.toml").write_text("version = 1\n")
    (tmp_path / "keys.txt").write_text("k:1\nk:2\nk:3\n")
    (tmp_path / "keys.csv").write_text("k:1,5\nk:2,6\nk:3,7\n")
    server.put("saved:1")
    keysweep.delete(server.url, "saved:*", backup="saved")
    server.fill(k=5)
    server.call("SADD", b"set \xff", "a1", "b1")

    def as_written(name, value):
        if name == "until_memory" and isinstance(value, int):
            return f"{value}B"
        return round(value, 6) if isinstance(value, float) else value

    def outline(result):
        arguments = {name: as_written(name, value) for name, value in result.arguments.items()}
        arguments.pop("max_matches", None)
        return result.operation, result.selection, arguments, result.backup, result.note

    for seed in range(40):
        call, arguments = drawn_call(random.Random(seed), tmp_path)
        written, previews = call(server.url, **arguments, plan=plan), []
        with pytest.raises(RefusedError) as declined:
            keysweep.apply(server.url, plan, hooks=Hooks(on_preview=decline(previews)))
        assert previews, (seed, declined.value)
        assert outline(declined.value.result) == outline(written), seed
        limits = (previews[0].max_keys, previews[0].max_time)
        assert limits == pytest.approx((arguments["pace"].max_keys, arguments["pace"].max_time))


def decline(previews):
    def on_preview(preview):
        previews.append(preview)
        raise RefusedError("enough")

    return on_preview


@pytest.mark.parametrize("applied_as", ["plans/p.toml", "elsewhere/deep/p.toml", "link.toml"])
def test_a_backup_lands_where_the_preview_said(server, tmp_path, monkeypatch, applied_as):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere" / "deep").mkdir(parents=True)
    (tmp_path / "plans").symlink_to("elsewhere/deep")
    (tmp_path / "link.toml").symlink_to("plans/p.toml")
    server.fill(k=3)
    cli("delete", "k:*", "--backup", "b.ksb", "--plan", "plans/p.toml", "-u", server.url)
    result = cli_json("apply", applied_as, "--yes", "-u", server.url)
    assert list(tmp_path.rglob("*.ksb")) == [tmp_path / "b.ksb"]
    assert result["backup"] == str(tmp_path / "b.ksb")


@pytest.mark.parametrize("patterns", [(), ("k:*",)])
def test_a_reviewer_can_narrow_the_plan_of_a_list(server, plan, tmp_path, patterns):
    server.put("k:1", "k:2", "k:3", "j:1")
    (listed := tmp_path / "keys.txt").write_text("k:1\nk:2\nj:1\n")
    keysweep.delete(server.url, Selection(*patterns, keys_from=listed), plan=plan)
    edit(plan, "[selection]", '[selection]\nexclude = ["k:2", "j:*"]')
    listed.write_text("k:3\nk:2\nj:1\n")
    with pytest.raises(RefusedError, match="put back that list"):
        keysweep.apply(server.url, plan)
    listed.write_text("k:1\nk:2\nj:1\n")
    keysweep.apply(server.url, plan)
    assert server.keys() == {b"k:2", b"k:3", b"j:1"}


def test_a_plan_without_max_unlisted_is_still_held_to_its_shapes(server, plan):
    server.put(*numbered("old:page", 100), "old:page:index")
    keysweep.delete(server.url, "old:*", plan=plan)
    edit(plan, "max_unlisted = 0\n", "")
    plan.write_text(re.sub(r"old:<word>:<word> #\w+", "old:<id>", plan.read_text()))
    assert keysweep.apply(server.url, plan, dry_run=True).would_change == 101
    server.put(*numbered("old:ledger", 20))
    with pytest.raises(RefusedError, match="old:ledger:<int>"):
        keysweep.apply(server.url, plan)


def test_a_dry_run_validates_a_plan(server, plan):
    server.fill(k=10)
    keysweep.delete(server.url, "k:*", plan=plan)
    assert "--dry-run" in one_line("apply", plan, "-u", server.url, code=2)
    assert cli_json("apply", plan, "--dry-run", "-u", server.url)["would_change"] == 10
    assert (len(server.keys()), "No run" in cli("runs").stdout) == (10, True)
    server.put("k:new:1")
    assert "k:new:<int>" in cli("apply", plan, "--dry-run", "-u", server.url, code=2).stderr
    server.fill(k=50)
    assert "max_matches" in cli("apply", plan, "--dry-run", "-u", server.url, code=2).stderr


def test_a_record_tells_the_whole_story(server, plan):
    server.fill(k=600)
    keysweep.delete(server.url, "k:*", plan=plan)
    keysweep.apply(server.url, plan, pace=Pace(max_keys=100))
    steering = Steering()

    def restart():
        server.kill(), server.start(), server.fill(k=10)
        steering.set(rate=5000)

    hooks = Hooks(on_progress=Midway(1, restart).hooks.on_progress, steering=steering)
    result = keysweep.apply(server.url, plan, pace=Pace(rate=300), resume=True, hooks=hooks)
    shown = cli("runs", "show", result.run).stdout
    digest = hashlib.sha256(plan.read_bytes()).hexdigest()
    for text in ("**Resumed:**", "restart, failover", "`--rate 300`", "`--rate 5000`", digest):
        assert text in shown


def test_a_version_in_quotes_gets_the_right_advice(server, plan):
    keysweep.delete(server.url, "k:*", plan=plan)
    edit(plan, "version = 1", 'version = "1"')
    assert one_line("apply", plan, "-y", "-u", server.url, code=2).endswith("version = 1\n")
