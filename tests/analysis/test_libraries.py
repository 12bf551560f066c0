"""Keyspaces that real libraries wrote get the shapes that their authors would name."""

import subprocess
import sys

import pytest
import redis

import keysweep

DJANGO = """
import django
from django.conf import settings
backend = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": url}
settings.configure(CACHES={"default": backend}, SECRET_KEY="k", ALLOWED_HOSTS=["*"])
django.setup()
from django.contrib.sessions.backends.cache import SessionStore
from django.core.cache import cache
from django.core.cache.utils import make_template_fragment_key
from django.http import HttpResponse
from django.test import RequestFactory
from django.views.decorators.cache import cache_page
view = cache_page(600)(lambda request: HttpResponse("hello"))
for n in range(40):
    SessionStore().create()
    cache.set(f"product:{n}", n)
    cache.set(make_template_fragment_key("sidebar", [n]), n)
    view(RequestFactory().get(f"/page/{n}"))
"""
CELERY = """
import uuid
from celery import Celery
app = Celery(broker=url, backend=url)
for n in range(40):
    app.send_task("add", [n])
    app.send_task("add", [n], queue="emails", priority=3)
    app.backend.mark_as_done(str(uuid.uuid4()), n)
"""
RQ = """
from redis import Redis
from rq import Queue, SimpleWorker
connection = Redis.from_url(url)
queue = Queue(connection=connection)
for n in range(20):
    queue.enqueue("math.sqrt", n - 2)
# Its listener for commands can take a minute to stop, and writes no key.
SimpleWorker.subscribe = SimpleWorker.unsubscribe = lambda self: None
SimpleWorker([queue], connection=connection).work(burst=True, logging_level="CRITICAL")
for n in range(8):
    queue.enqueue("math.sqrt", n)
"""


@pytest.mark.parametrize(
    ("application", "shapes"),
    [
        pytest.param(
            DJANGO,
            {
                ":1:django.contrib.sessions.cache<id>",
                ":1:product:<int>",
                ":1:template.cache.sidebar.<hex>",
                ":1:views.decorators.cache.cache_header..<hex>.en-us.America/Chicago",
                ":1:views.decorators.cache.cache_page..GET.<hex>.<hex>.en-us.America/Chicago",
            },
            id="django",
        ),
        pytest.param(
            CELERY,
            {
                "celery",
                r'"emails\x06\x16<int>"',
                "celery-task-meta-<uuid>",
                "_kombu.binding.celery",
                "_kombu.binding.emails",
                "_kombu.binding_permanent.celery",
                "_kombu.binding_permanent.emails",
            },
            id="celery",
            marks=pytest.mark.skipif(redis.VERSION < (6, 4), reason="Celery needs redis-py 6.4"),
        ),
        pytest.param(
            RQ,
            {
                "rq:job:<uuid>",
                "rq:results:<uuid>",
                "rq:worker:<hex>",
                "rq:queue:default",
                "rq:finished:default",
                "rq:failed:default",
                "rq:queues",
                "rq:clean_groups",
            },
            id="rq",
        ),
    ],
)
def test_shapes_and_no_findings(server, tmp_path, application, shapes):
    subprocess.run([sys.executable, "-c", f"url = {server.url!r}\n{application}"], check=True)
    audit = keysweep.audit(server.url, suggest_policy=True)
    assert {leaf.shape for leaf in audit.tree.leaves()} == shapes
    assert audit.findings == ()
    policy = tmp_path / "policy.toml"
    policy.write_text(audit.suggested_policy)
    assert keysweep.check(server.url, policy).passed
