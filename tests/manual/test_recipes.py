"""The recipes, as the manual prints them, on data that the real libraries wrote if possible."""

import json
import re
import shlex
import subprocess
import sys
import time
from base64 import b64decode
from pathlib import Path

import pytest
import redis

from rig import Server, cli

PAGE = (Path(__file__).parents[2] / "docs" / "recipes.md").read_text()
APPLICATIONS = """
import json, uuid
import django, redis
from django.conf import settings
settings.configure(
    CACHES={"default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}},
    SESSION_ENGINE="django.contrib.sessions.backends.cache",
    INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "cacheops"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHEOPS_REDIS=url,
    CACHEOPS={"contenttypes.*": {"ops": "all", "timeout": 3600}},
    SECRET_KEY="k",
)
django.setup()
from django.contrib.auth import login, user_logged_in
from django.contrib.auth.models import User
from django.contrib.sessions.backends.cache import SessionStore
from django.http import HttpRequest
user_logged_in.disconnect(dispatch_uid="update_last_login")  # it needs a database
made = {name: [] for name in ("guests", "succeeded", "failed", "finished", "remains", "evicted")}
for n in range(20):
    request = HttpRequest()
    request.session = SessionStore()
    request.session["cart"] = [n] * n * 100
    if n % 2:
        login(request, User(pk=n), "django.contrib.auth.backends.ModelBackend")
    request.session.save()
    if not n % 2:
        made["guests"].append(":1:" + request.session.cache_key)

from django.contrib.contenttypes.models import ContentType
from django.db import connection
with connection.schema_editor() as editor:
    editor.create_model(ContentType)
for n in range(12):
    list(ContentType.objects.filter(app_label=f"app{n % 3}", pk__gt=n))
cached = redis.Redis.from_url(url)
made["expired"] = [key.decode() for key in cached.keys("q:*")[:5]]
cached.delete(*made["expired"])

from celery import Celery
backend = Celery(broker=url, backend=url).backend
for n in range(10):
    made["succeeded"].append(f"celery-task-meta-{(task := uuid.uuid4())}")
    backend.mark_as_done(str(task), n)
    backend.mark_as_failure(str(uuid.uuid4()), ValueError('"status": "SUCCESS"'))

from rq import Queue, SimpleWorker
queue = Queue(connection=redis.Redis.from_url(url))
jobs = [queue.enqueue("math.sqrt", n, result_ttl=-1) for n in range(-3, 9)]
# Its listener for commands can take a minute to stop, and writes no key.
SimpleWorker.subscribe = SimpleWorker.unsubscribe = lambda self: None
SimpleWorker([queue], connection=queue.connection).work(burst=True, logging_level="CRITICAL")
made["failed"], made["evicted"], made["finished"] = (
    [f"rq:job:{job.id}" for job in some] for some in (jobs[:3], jobs[3:5], jobs[5:])
)
queue.connection.delete(*made["evicted"])
deleted, waiting = queue.enqueue("math.sqrt", 1), queue.enqueue("math.sqrt", 2)
deleted.delete()
deleted.set_status("finished")
made["remains"].append(f"rq:job:{deleted.id}")
print(json.dumps(made))
"""

pytestmark = pytest.mark.skipif(redis.VERSION < (6, 4), reason="Celery needs redis-py 6.4")


@pytest.fixture(scope="module")
def written(program):
    """Each key's TTL and dump, since these frameworks do not write to a cluster themselves."""
    with Server(program) as server:
        code = f"url = {server.url!r}\n{APPLICATIONS}"
        made = json.loads(subprocess.check_output([sys.executable, "-c", code]))
        app = server.redis
        dumps = {key: (max(0, app.pttl(key)), app.dump(key)) for key in server.keys("*")}
    return dumps, {name: {key.encode() for key in keys} for name, keys in made.items()}


def tagged(text, place):
    """BullMQ needs a hash tag in a cluster."""
    return text.replace("bull:", "{bull}:") if hasattr(place, "nodes") else text


def follow(heading, place):
    block = re.search(rf"(?ms)^## {heading}$.*?^```sh\n(.*?)^```", PAGE)[1]
    block = tagged(block, place)
    for line in block.replace("\\\n", "").replace("-p 7000", f"-u {place.url}").splitlines():
        command, _, output = line.partition(" > ")
        program, *words = shlex.split(command)
        if program != "keysweep":
            subprocess.run(line, shell=True, check=True)
        elif output:
            Path(output).write_text(cli(*words).stdout)
        else:
            cli(*words, *["--yes"] * (words[0] != "scan"))


@pytest.mark.parametrize("topology", ["server", pytest.param("cluster", marks=pytest.mark.slow)])
def test_each_recipe(request, written, tmp_path, monkeypatch, topology):
    place, (dumps, made) = request.getfixturevalue(topology), written
    app = (redis.RedisCluster if topology == "cluster" else redis.Redis).from_url(place.url)
    for key, (ttl_ms, dump) in dumps.items():
        app.restore(key, ttl_ms, dump)
    monkeypatch.chdir(tmp_path)

    def deleted_by(heading):
        before = place.keys()
        follow(heading, place)
        return before - place.keys()

    def in_conjs():
        return set().union(*map(app.smembers, place.keys("conj:*")))

    def finished():
        return {b"rq:job:" + id for id in app.zrange("rq:finished:default", 0, -1)}

    assert deleted_by("Django: sessions with no user") == made["guests"]
    assert made["expired"] < (before := in_conjs())
    follow("django-cacheops: entries that have expired", place)
    assert in_conjs() == before - made["expired"]
    assert deleted_by("Celery: results of the tasks that succeeded") == made["succeeded"]
    assert deleted_by("RQ: the jobs that failed") == made["failed"] | {b"rq:failed:default"}
    assert deleted_by("RQ: what is left of deleted jobs") == made["remains"]
    follow("RQ: finished jobs that never expire", place)
    assert {key for key in place.keys("rq:job:*") if app.ttl(key) > 0} == made["finished"]
    assert finished() == made["finished"] | made["evicted"]
    assert (deleted_by("RQ: ids whose job is gone"), finished()) == (set(), made["finished"])
    follow("Bring back a few keys", place)
    assert len(place.keys() & made["guests"]) == 2
    streams = place.keys("rq:results:*")
    assert deleted_by("Have a program choose the keys") == streams != set()
    for backup in tmp_path.glob("*.ksb"):
        cli("restore", backup, "--yes", "-u", place.url)
    assert (place.keys(), finished()) == (dumps.keys(), made["finished"] | made["evicted"])
    assert app.zcard("rq:failed:default") == 3


@pytest.mark.slow
@pytest.mark.parametrize("topology", ["server", "cluster"])
def test_the_recipes_for_other_languages(request, tmp_path, monkeypatch, topology):
    place, now, day = request.getfixturevalue(topology), time.time(), 86_400
    app = (redis.RedisCluster if topology == "cluster" else redis.Redis).from_url(place.url)
    bullmq = json.loads(tagged(Path(__file__).with_name("bullmq.json").read_text(), place))
    completed, events = tagged("bull:mail:completed", place), tagged("bull:mail:events", place)
    monkeypatch.chdir(tmp_path)

    def deleted_by(heading):
        before = place.keys()
        follow(heading, place)
        return set(map(bytes.decode, before - place.keys()))

    for key, dump in bullmq["dumps"].items():
        app.restore(key, 0, b64decode(dump))
    for id in app.zrange(completed, 0, -1):
        app.zincrby(completed, int(now - bullmq["at"]) * 1000, id)
    assert deleted_by("BullMQ: old completed jobs") == set(bullmq["cleaned"])
    assert (app.zcard(completed), app.xlen(events) > 50) == (6, True)
    follow("BullMQ: long event streams", place)
    assert app.xlen(events) == 50

    dead = {
        (name, days): f'{{"class":"{name}Job","jid":"{days}"}}'
        for name in ("Report", "Mail")
        for days in (1, 40)
    }
    app.zadd("dead", {job: now - days * day for (_, days), job in dead.items()})
    follow("Sidekiq: the dead set", place)
    assert app.zrange("dead", 0, -1) == [dead["Mail", 1].encode()]

    sets = ("laravel_horizon:failed_jobs", "laravel_horizon:recent_failed_jobs")
    for days in (1, 2, 5):
        app.hset(f"laravel_horizon:{days}", "status", "failed")
        for name in sets:
            app.zadd(name, {days: -(now - days * day)})
    assert deleted_by("Laravel Horizon: old failed jobs") == {"laravel_horizon:5"}
    assert [app.zrange(name, 0, -1) for name in sets] == [[b"1", b"2"]] * 2

    app.hset("spring:session:sessions:a", mapping={"creationTime": 1, "lastAccessedTime": 1})
    app.set("spring:session:sessions:expires:a", "")
    app.hset("spring:session:sessions:b", "lastAccessedTime", 1)
    assert deleted_by("Spring Session: broken sessions") == {"spring:session:sessions:b"}

    place.put("user:42:name", "cart:42", "user:420:name")
    Path("ids.csv").write_text("id\n42\n7\n")
    assert deleted_by("An erasure request") == {"user:42:name", "cart:42"}
    assert Path("erased.csv").read_text() == "id,keys\n42,2\n7,0\n"
