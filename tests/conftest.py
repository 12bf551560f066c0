import gc
import os
import random
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

import unhurried
from keysweep.client.throwaway import find_server
from rig import PATIENT_NODES, Cluster, Server, chromium

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
unhurried.install()


KEPT_CASES = 2  # of a test that needs a server; `make test` leaves the others to the matrix
KEPT_WHOLE = "test_the_examples_print_what_the_page_shows"
# For tests, or single cases, that carry no marker of their own.
PROMISED = {
    "test_keys_read_on_replicas_that_were_attached_later_stay[noeviction]": 1,
    "test_a_key_read_on_a_cluster_replica_stays": 1,
    "test_kill_9_at_each_point_loses_no_acknowledged_value[after delete]": 5,
    "test_a_shape_that_starts_with_an_id_is_only_listed": 9,
    "test_a_violation_is_fixed_only_inside_a_namespace": 9,
}
TESTED = pytest.StashKey[set]()


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def needs_a_cluster(item):
    names = [*item.fixturenames, *(v for v in parameters(item).values() if isinstance(v, str))]
    return "cluster" in names or "start_cluster" in names


def kind_of(item):
    """Cases of one kind repeat each other. Among command lines, each command is a kind."""
    command = parameters(item).get("command")
    return item.path, item.originalname, isinstance(command, str) and command.partition(" ")[0]


@pytest.hookimpl(tryfirst=True)  # before -m and -k choose
def pytest_collection_modifyitems(config, items):
    cases, tested = Counter(), config.stash.setdefault(TESTED, set())
    for item in items:
        if promise := PROMISED.get(item.name) or PROMISED.get(item.originalname):
            item.add_marker(pytest.mark.promise(promise))
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.browser)
            item.add_marker(pytest.mark.slow)
        if "program" not in item.fixturenames:
            continue
        item.add_marker(pytest.mark.server)
        place = "cluster" if needs_a_cluster(item) else "server"
        tested |= {(n, place) for marker in item.iter_markers("promise") for n in marker.args}
        if place == "cluster":
            item.add_marker(pytest.mark.slow)
        elif item.originalname != KEPT_WHOLE and not item.get_closest_marker("slow"):
            cases[kind_of(item)] += 1
            if cases[kind_of(item)] > KEPT_CASES:
                item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # else a full collection stops the proxies, which then look like silent servers


@pytest.fixture
def promises_tested(pytestconfig):
    """Pairs such as (4, "cluster"), from all the tests that were collected."""
    return pytestconfig.stash[TESTED]


@pytest.fixture(autouse=True)
def state_dir(tmp_path, monkeypatch):
    """No test sees the developer's own target, password or checkpoints."""
    for name in ("URL", "POLICY", "SENTINEL_AUTH"):
        monkeypatch.delenv(f"KEYSWEEP_{name}", raising=False)
    for name in ("REDISCLI_AUTH", "REDIS_URL", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # hundreds of processes start
    monkeypatch.setenv("KEYSWEEP_STATE_DIR", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture(autouse=True)
def seeded():
    """Previews and audits draw their samples with it."""
    random.seed(0)


@pytest.fixture(autouse=True)
def time_for_samples(request, monkeypatch):
    if "hurried" not in request.fixturenames and not request.node.get_closest_marker("chaos"):
        monkeypatch.setenv(unhurried.SWITCH, "1")


@pytest.fixture
def hurried():
    """Samples get only the time that they get in real life."""


@pytest.fixture
def own_tmp(tmp_path, monkeypatch):
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def program():
    return find_server(os.environ.get("KEYSWEEP_TEST_SERVER"))


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(program, stack):
    return lambda *settings: stack.enter_context(Server(program, *settings))


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def start_cluster(program, stack):
    return lambda *settings, **options: Cluster(stack, program, *settings, **options)


@pytest.fixture
def cluster(start_cluster):
    return start_cluster(PATIENT_NODES)


@pytest.fixture
def browser():
    """Not kept between tests: Playwright's event loop would be in the way of asyncio's."""
    yield from chromium()


@pytest.fixture
def page(browser):
    """A page on which no script fails and nothing is asked of another host."""
    trouble = []
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    local = ("http://127.0.0.1:", "file:", "data:", "blob:")
    page.on("request", lambda sent: sent.url.startswith(local) or trouble.append(sent.url))
    yield page
    assert trouble == []
