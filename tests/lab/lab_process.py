"""A running `keysweep lab`, and ways to it and its servers that go around the page."""

import http.client
import json
from contextlib import closing
from urllib.parse import urlsplit

import redis

from bench.servers import until
from rig import spawn

KEYS = 20_000
LESSONS = (
    *("basics", "names", "listing", "cursor", "freeing"),
    *("ttls", "expired", "storm", "eviction"),
)


class Lab:
    def __init__(self, stack, program, *options, keys=KEYS):
        self._stack = stack
        self.process = spawn(stack, "lab", "--server", program, "--keys", keys, *options)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        _, self.host, self.path, *_ = urlsplit(self.url)
        self.port = urlsplit(self.url).port

    def request(self, method, path, body=None, **headers):
        """As the page would send it, but for `headers`. None leaves one out."""
        headers = {"Host": self.host, "Origin": f"http://{self.host}"} | headers
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, path, body, {k: v for k, v in headers.items() if v})
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def act(self, action, status=200, **given):
        response = self.request("POST", self.path + action, json.dumps(given))
        assert response.status == status, response.text
        return json.loads(response.text)

    def wait_for_run(self, lesson, method):
        def run():
            run = self.act(f"{lesson}/state")["runs"][method]
            return run["phase"] in ("done", "stopped", "failed") and run

        return until(run)

    def server_of(self, lesson):
        port = self.act(f"{lesson}/state")["port"]
        client = redis.Redis.from_url(f"redis://127.0.0.1:{port}?protocol=2", decode_responses=True)
        return self._stack.enter_context(client)
