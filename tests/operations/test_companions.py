"""`--index` with `--older-than`, and with several keys for each id."""

import time

import pytest
import redis

import keysweep
from keysweep import Hooks, Pace, RefusedError, Selection
from quirks import Quirk, changes_keys
from rig import Midway, cli, cli_json, one_line

DAY_S = 86_400
UNITS = {"seconds": 1, "ms": 1000, "negative-seconds": -1}


class Queue:
    def __init__(self, place, prefix, id="{}"):
        kind = redis.RedisCluster if hasattr(place, "nodes") else redis.Redis
        self.place, self.app, self.url = place, kind.from_url(place.url), place.url
        self.prefix, self.index = prefix, f"{prefix}done"
        self.templates = [f"{prefix}{id}:logs", f"{prefix}{id}"]

    def keys_of(self, ids):
        return {
            template.replace("{}", str(id)).encode() for id in ids for template in self.templates
        }

    def finish(self, ids, days_ago, unit="ms"):
        self.place.put(*map(bytes.decode, self.keys_of(ids)))
        self.app.zadd(
            self.index, dict.fromkeys(ids, (time.time() - days_ago * DAY_S) * UNITS[unit])
        )

    def old(self, unit="ms", **more):
        by_age = {"older_than": 7 * DAY_S, "score_unit": unit}
        return Selection(index=self.index, index_template=self.templates, **by_age, **more)

    def ids(self):
        return set(map(bytes.decode, self.app.zrange(self.index, 0, -1)))

    def keys(self):
        return self.place.keys() - {self.index.encode()}


@pytest.fixture(params=["server", "cluster"])
def queue(program, request):
    place = request.getfixturevalue(request.param.replace("cluster", "emptied_cluster"))
    return Queue(place, "q:", "{{}}")


@pytest.fixture
def in_one_slot(queue):
    return Queue(queue.place, "{q}:") if hasattr(queue.place, "nodes") else queue


def test_old_jobs_go_with_their_companions_and_come_back(queue, tmp_path):
    queue.finish([*range(40), "odd:logs"], 8)
    queue.finish(range(40, 50), 6)
    queue.app.delete("q:{3}:logs", "q:{4}")
    before, scores = queue.keys(), queue.app.zrange(queue.index, 0, -1, withscores=True)
    plan, backup, at = tmp_path / "p.toml", tmp_path / "b.ksb", ("-u", queue.url)
    old = ("--index", queue.index, "--older-than", "7d", "--score-unit", "ms")
    templates = [f"--index-template={each}" for each in queue.templates]
    cli("delete", *old, *templates, "--backup", backup, "--plan", plan, *at)
    assert cli_json("apply", plan, "-y", *at)["changed"] == 80
    assert (queue.keys(), len(queue.ids())) == (queue.keys_of(range(40, 50)), 10)
    cli("restore", backup, "-y", *at)
    assert (queue.keys(), queue.app.zrange(queue.index, 0, -1, withscores=True)) == (before, scores)


def test_an_id_stays_while_one_of_its_keys_does(queue, tmp_path):
    queue.finish(range(30), 8)
    queue.app.delete("q:{3}:logs")
    queue.app.expire("q:{5}", 1000)
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\nprotected = ["q:{4}:logs"]\n')
    selection = queue.old(exclude="q:{[23]}:logs", no_ttl=True)
    assert keysweep.delete(queue.url, selection, policy=policy)
    assert queue.ids() == {"2", "4", "5"}
    assert queue.keys() == {b"q:{2}:logs", b"q:{4}:logs", b"q:{5}"}


@pytest.mark.parametrize("backup", [False, True])
def test_a_job_that_is_requeued_keeps_all_its_keys(in_one_slot, tmp_path, backup):
    queue = in_one_slot
    queue.finish(range(200), 8)
    options = {"backup": tmp_path / "b.ksb"} if backup else {}
    seen = []

    def requeue():
        seen.append(queue.keys())
        queue.app.delete(queue.index)

    midway = Midway(40, requeue)
    assert keysweep.delete(
        queue.url, queue.old(), pace=Pace(rate=301), hooks=midway.hooks, **options
    )
    for keys in (*seen, queue.keys()):
        whole = [id for id in range(200) if queue.keys_of([id]) <= keys]
        assert keys == queue.keys_of(whole) != set()


def test_jobs_whose_keys_are_in_different_slots_are_refused(emptied_cluster):
    queue = Queue(emptied_cluster, "q:")
    queue.finish(range(10), 8)
    with pytest.raises(RefusedError, match="different slots"):
        keysweep.delete(queue.url, queue.old())
    assert len(list(keysweep.scan(queue.url, queue.old()))) == 20


def test_a_job_with_a_big_value_stays_whole_under_a_backup(in_one_slot, tmp_path):
    queue = in_one_slot
    queue.finish(range(5), 8)
    for id in (1, 2):
        queue.app.set(min(queue.keys_of([id])), "x" * 300_000)
    queue.app.delete(max(queue.keys_of([2])))
    dry = keysweep.delete(queue.url, queue.old(), backup=tmp_path / "a.ksb", dry_run=True)
    done = keysweep.delete(queue.url, queue.old(), backup=tmp_path / "a.ksb")
    assert (dry.would_change, dry.failed) == (done.changed, done.failed)
    assert (done.status, queue.keys(), queue.ids()) == ("incomplete", queue.keys_of([1]), {"1"})
    assert "max_latency" in next(iter(done.failed))
    assert keysweep.delete(
        queue.url, queue.old(), backup=tmp_path / "b.ksb", pace=Pace(max_latency=0.01)
    )
    assert queue.place.keys() == set()


@pytest.mark.parametrize("size", [1, 2000])
def test_a_key_that_is_saved_again_holds_back_its_job(server, stack, tmp_path, size):
    queue, seen = Queue(server, "q:"), []
    queue.finish(range(5), 8)
    server.redis.set("q:1", "x" * size)

    def watch(command, forward):
        if changes_keys(command) and b"q:1" in command:
            server.redis.set("q:1", "y" * size, xx=True)
        reply = forward(command)
        seen.append(server.redis.exists("q:1", "q:1:logs"))
        return reply

    url = stack.enter_context(Quirk(server, watch)).url
    assert keysweep.delete(url, queue.old(), backup=tmp_path / "b.ksb", pace=Pace(rate=50))
    assert set(seen) == {0, 2}


def test_a_value_that_is_searched_later_holds_back_its_job(server, stack):
    queue, changes = Queue(server, "q:"), []
    queue.finish([1], 8)
    server.redis.mset({"q:1": "done", "q:1:logs": "done" * 5000})

    def note(command, forward):
        if changes_keys(command):
            changes.append(queue.keys_of([1]).intersection(command))
        return forward(command)

    url = stack.enter_context(Quirk(server, note)).url
    assert keysweep.delete(url, queue.old(value_contains="done")).changed == 2
    assert changes[0] == queue.keys_of([1])


def test_under_one_hash_tag_a_job_is_checked_by_the_script_that_deletes_it(emptied_cluster, stack):
    queue, owner = Queue(emptied_cluster, "{q}:"), emptied_cluster.owner_of("{q}")
    queue.finish(range(5), 8)

    def requeue(command, forward):
        if changes_keys(command):
            owner.call("ZREM", queue.index, 3)
        return forward(command)

    proxy = stack.enter_context(Quirk(owner, requeue))
    templates = [f"--index-template={each}" for each in queue.templates]
    at = ("-u", proxy.url, "--map-address", f"{owner.address}=127.0.0.1:{proxy.port}")
    cli("delete", "--index", queue.index, *templates, "-y", *at)
    assert (queue.keys(), queue.ids()) == (queue.keys_of([3]), set())


def test_a_run_stops_between_jobs_and_resumes(in_one_slot):
    queue = in_one_slot
    queue.finish(range(50), 8)
    stopped = keysweep.delete(
        queue.url, queue.old(), pace=Pace(max_keys=7), hooks=Hooks(record=True)
    )
    assert (stopped.status, stopped.changed) == ("incomplete", 6)
    assert keysweep.delete(queue.url, queue.old(), resume=True, pace=Pace(max_keys=1)).changed == 2
    assert keysweep.delete(queue.url, queue.old(), resume=True).changed == 92
    assert queue.place.keys() == set()


@pytest.mark.parametrize("unit", UNITS)
def test_a_job_that_has_finished_again_is_no_longer_old(queue, unit):
    queue.finish(range(10), 8, unit)

    def finish_again(preview):
        queue.finish([1, 2], 0, unit)
        queue.app.delete("q:{2}", "q:{2}:logs")

    assert keysweep.delete(queue.url, queue.old(unit), hooks=Hooks(on_preview=finish_again))
    assert (queue.ids(), queue.keys()) == ({"1", "2"}, queue.keys_of([1]))


def test_scores_that_are_not_known_to_be_times_are_refused(server):
    queue = Queue(server, "q:")
    queue.finish(range(10), 1, "seconds")
    with pytest.raises(RefusedError, match="not all Unix times in ms"):
        keysweep.delete(server.url, queue.old("ms"))
    server.redis.sadd("set", "q:1")
    deleting = ("delete", "-y", "-u", server.url, "--older-than", "1s")
    assert "--score-unit" in one_line(*deleting, "--index", "q:done", code=2)
    assert "no sorted set" in one_line(*deleting, "--index", "set", "--score-unit", "ms", code=2)
    assert "--index" in one_line(*deleting, "q:*", code=2)
    assert len(server.keys()) == 22
