"""The manual's Django, Celery, FastAPI and pytest examples, each in the real framework."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from bench.servers import until
from scripts.refresh_manual import ROOT

DJANGO = """
import os, django
os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
django.setup()
from django.core.cache import cache
from django.test import RequestFactory
import asyncio, async_views, views
cache.set_many({"product:7:page": 1, "product:7:price": 1, "product:77:page": 1})
print(views.forget_product(RequestFactory().post("/"), 7).content.decode())
print(asyncio.run(async_views.cache_size(RequestFactory().get("/"))).content.decode())
"""
DJANGO_REDIS = """
import os
os.environ["DJANGO_SETTINGS_MODULE"] = "django_redis_settings"
from django.core.cache import cache
cache.set_many({"page:1": 1, "user:1": 1})
print(cache.delete_pattern("page:*"), cache.keys("*"))
"""
FASTAPI = """
from fastapi.testclient import TestClient
import api
with TestClient(api.app) as browser:
    print(browser.get("/users/7/carts").text, browser.delete("/users/7/carts").text)
"""


@pytest.fixture(autouse=True)
def project(server, tmp_path, monkeypatch):
    page = (ROOT / "docs/library.md").read_text() + (ROOT / "docs/django.md").read_text()
    page = page.replace("127.0.0.1:7000", server.address)
    for name, code in re.findall(r"(?s)```python\n# (\w+\.py)\n(.*?)```", page):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True)


def test_django(server):
    assert python(DJANGO) == '{"status": "complete", "deleted": 2}\n{"keys": 1}\n'
    assert server.client(db=1).keys() == [b"shop:1:product:77:page"]


def test_django_redis(server):
    assert python(DJANGO_REDIS) == "1 ['user:1']\n"
    assert "keys" not in server.calls()


def test_the_example_of_a_test_with_fakeredis():
    assert "1 passed" in python("import pytest; pytest.main(['test_pages.py'])")


def test_fastapi(server):
    server.put("cart:7:a", "cart:77:a")
    assert python(FASTAPI) == '["cart:7:a"] {"status":"complete","deleted":1}\n'
    assert server.keys() == {b"cart:77:a"}


@pytest.mark.slow
@pytest.mark.skipif(redis.VERSION < (6, 4), reason="this Celery needs redis-py 6.4")
def test_celery_with_a_forking_worker(server, stack):
    server.put("tenant:a*:1", "tenant:a*:2", "tenant:acme:1")
    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "--concurrency=1"]
    command += ["--without-mingle", "--without-gossip", "--loglevel=INFO", "--logfile=log"]
    worker = stack.enter_context(subprocess.Popen(command))
    stack.callback(worker.terminate)
    python("import tasks; tasks.forget_tenant.delay('a*')")
    until(
        lambda: Path("log").exists() and re.search(r"succeeded .*: 2", Path("log").read_text()), 120
    )
    assert server.keys() == {b"tenant:acme:1"}
