"""`--index` never destroys a set that is not an index, and its undo brings the index back."""

import pytest
import redis

import keysweep
from bench.servers import until
from keysweep import Pace, Selection
from rig import cli, cli_json, one_line


@pytest.fixture(params=["server", "cluster"])
def place(program, request):
    place = request.getfixturevalue(request.param)
    kind = redis.RedisCluster if request.param == "cluster" else redis.Redis
    place.app = kind.from_url(place.url)
    return place


@pytest.mark.parametrize(
    ("index", "member", "key"),
    [
        ("queue:done", "{}", "queue:{}"),
        ("finished", "{}", "bull:mail:{}:data"),
        ("tags", "page:{}", "shop:page:{}"),
        ("finished", "{}", "job_{}.json"),
    ],
)
def test_a_set_of_ids_is_refused(place, index, member, key):
    place.put(*(key.format(n) for n in range(100)), "7")
    place.app.sadd(index, *(member.format(n) for n in range(100)))
    before = place.keys()
    complaint = one_line("delete", "--index", index, "-y", "-u", place.url, code=2)
    assert key.format("<member>").replace("page:", "") in complaint
    assert (place.keys(), place.app.scard(index)) == (before, 100)


@pytest.mark.parametrize("member", ["{}", "repeat:{}"])
def test_a_set_of_ids_is_refused_although_some_are_keys_by_chance(place, member):
    ids = [member.format(n) for n in range(100)]
    place.put(*(f"job:{id}" for id in ids), *ids[:15])
    place.app.sadd("done", *ids)
    before = place.keys()
    assert "job:<member>" in one_line("delete", "--index", "done", "-y", "-u", place.url, code=2)
    assert (place.keys(), place.app.scard("done")) == (before, 100)


def test_resume_does_not_take_ids_for_the_index_that_it_began_with(server):
    server.fill(k=100)
    server.redis.sadd("index", *server.keys())
    keysweep.delete(server.url, Selection(index="index"), pace=Pace(max_keys=50))
    server.redis.delete("index")
    server.redis.sadd("index", *range(100))
    keysweep.delete(server.url, "k:*")
    keysweep.delete(server.url, Selection(index="index"), resume=True)
    assert server.redis.scard("index") == 100


def test_a_set_in_which_no_member_is_a_key_stays(place):
    place.app.sadd("colours", "red", "green")
    deleting = ("delete", "--index", "colours", "-y", "-u", place.url)
    assert "--missing-ok" in one_line(*deleting, code=2)
    done = cli(*deleting, "--missing-ok")
    assert "index is left as it is" in done.stderr
    assert place.app.smembers("colours") == {b"red", b"green"}


def test_an_index_whose_keys_have_nearly_all_expired_is_still_emptied(place):
    place.put("k:7")
    place.app.sadd("index", *(f"k:{n}" for n in range(2000)))
    result = keysweep.delete(place.url, Selection(index="index"))
    assert (result.status, result.changed, result.gone) == ("complete", 1, 1999)
    assert place.keys() == set()


@pytest.mark.parametrize("kind", ["set", "zset"])
def test_restore_puts_the_members_back(place, tmp_path, kind):
    place.fill(**{"k": 1500, "k:{index}": 5})
    scores = {name: number / 3 for number, name in enumerate([*place.keys(), b"k:stale"])}
    if kind == "set":
        place.app.sadd("index", *scores)
    else:
        place.app.zadd("index", scores)
    place.app.expire("index", 5000)
    before = place.keys()

    def entries():
        if kind == "set":
            return place.app.smembers("index")
        return place.app.zrange("index", 0, -1, withscores=True)

    whole, undo = entries(), tmp_path / "undo"
    cli("delete", "--index", "index", "--backup", undo, "-y", "-u", place.url)
    assert place.keys() == set()
    assert cli_json("restore", undo, "k:1", "-y", "-u", place.url)["changed"] == 1
    assert len(entries()) == 1
    assert cli_json("restore", undo, "-y", "-u", place.url)["matched"] == 1505
    assert (place.keys(), entries()) == (before, whole)
    assert 4000 < place.app.ttl("index") <= 5000


def test_restore_asks_when_only_the_index_is_left_to_do(server, tmp_path):
    server.put("k:1")
    server.redis.sadd("index", "k:1")
    keysweep.delete(server.url, Selection(index="index"), backup=tmp_path / "undo")
    server.put("k:1")
    keysweep.restore(server.url, tmp_path / "undo", hooks=keysweep.Hooks(confirm=lambda _: True))
    assert server.redis.smembers("index") == {b"k:1"}


def test_keys_that_a_restart_brings_back_between_two_runs_go_too(cluster):
    cluster.fill(k=3000)
    app = redis.RedisCluster.from_url(cluster.url)
    app.sadd("index", *cluster.keys())
    shard = next(node for node in cluster.nodes if node is not cluster.owner_of("index"))
    shard.call("SAVE")
    arguments = ["delete", "--index", "index", "-y", "-u", cluster.url, "--resume"]
    cli(*arguments, "--max-keys", 2500, code=3)
    shard.kill()
    shard.start()
    until(lambda: b"cluster_state:ok" in shard.call("CLUSTER", "INFO"))
    cli(*arguments)
    assert cluster.keys() == set()


def test_a_resumed_run_empties_the_index_although_its_keys_are_gone(place):
    keys = [f"k:{n}" for n in range(100)]
    place.put(*keys)
    place.app.sadd("index", *keys)
    keysweep.delete(place.url, Selection(index="index"), pace=Pace(max_keys=99))
    place.app.delete(*keys)
    assert keysweep.delete(place.url, Selection(index="index"), resume=True).status == "complete"
    assert place.keys() == set()
