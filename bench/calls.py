"""Library calls as an application makes them: small ones, and many at once."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from statistics import median
from tempfile import TemporaryDirectory

import redis
import trustme

import keysweep
from bench.distance import port_at
from bench.harness import (
    Measurement,
    Setup,
    expect_keys,
    measure_work,
    medians,
    report_latency,
    report_target,
)
from keysweep.client.throwaway import Throwaway, free_port
from keysweep.lab.workload import fill

_KEYS = 1000
_MATCHES = (10, 100, 500)
_ROUTES = ("loopback", "2 ms", "TLS")
_TURNS_PER_RUN = 15
_PREFIX = ":1:"  # what Django puts before a key
_CALLS = 40
_LARGE_KEYS = 400  # for each call
_STREAM_S = 2.0
_THEIRS = "django-redis"

_Delete = Callable[[str], object]


def _django_redis(url: str, **options: str) -> _Delete:
    settings = import_module("django.conf").settings  # only these suites need Django
    if not settings.configured:
        settings.configure()
    cache = import_module("django_redis.cache").RedisCache(url, {"OPTIONS": options})
    return partial(cache.delete_pattern, itersize=1000)


def _keysweep(target: str | redis.Redis, pace: keysweep.Pace | None = None) -> _Delete:
    def delete(pattern: str) -> None:
        if (result := keysweep.delete(target, _PREFIX + pattern, pace=pace)).status != "complete":
            raise SystemExit(f"a call was {result.status}: {result.reason}")

    return delete


def small(setup: Setup) -> None:
    print(f"| route | matches | {_THEIRS} | with a client | | with a URL | | its CLIENT_CLASS | |")
    print("|---|---|---|---|---|---|---|---|---|")
    worst: dict[tuple[int, str], float] = {}
    for route in _ROUTES:
        for matches in _MATCHES:
            theirs, *ours = _small_deletes(setup, route, matches)
            ratios = [median(a / b for a, b in zip(each, theirs, strict=True)) for each in ours]
            cells = [
                f"{median(each) * 1000:.1f} ms | {ratio:.1f}x"
                for each, ratio in zip(ours, ratios, strict=True)
            ]
            print(f"| {route} | {matches} | {median(theirs) * 1000:.1f} ms | {' | '.join(cells)} |")
            worst[matches, route] = max(ratios)
    print()
    for (matches, route), ratio in worst.items():
        if most := {10: 2, 500: route == "loopback"}.get(matches):
            case = f"{matches} matches, {route}, against {_THEIRS}"
            report_target(case, f"{ratio:.1f}x", f"at most {most:d}x", ratio <= most)


@contextmanager
def _server_by(setup: Setup, route: str) -> Iterator[tuple[Throwaway, str]]:
    if route != "TLS":
        with Throwaway(setup.program) as server, port_at(server, 2 * (route == "2 ms")) as port:
            yield server, f"redis://127.0.0.1:{port}"
        return
    with TemporaryDirectory() as folder:
        authority, port, ca, pem = trustme.CA(), free_port(), f"{folder}/ca", f"{folder}/pem"
        authority.cert_pem.write_to_path(ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
        tls = (f"port {port}", f"cert-file {pem}", f"key-file {pem}", "auth-clients no")
        with Throwaway(setup.program, *(f"tls-{setting}" for setting in tls)) as server:
            yield server, f"rediss://127.0.0.1:{port}?ssl_ca_certs={ca}"


def _small_deletes(setup: Setup, route: str, matches: int) -> list[list[float]]:
    """The seconds of each turn, for each method. The first turn only warms up."""
    with _server_by(setup, route) as (server, url), redis.Redis.from_url(url) as client:
        fill(server, f"{_PREFIX}user:", _KEYS - matches)
        client.ping()  # as in an application, it has a connection, which keysweep checks
        drop_in = _django_redis(url, CLIENT_CLASS="keysweep.django.Client")
        methods = (_django_redis(url), _keysweep(client), _keysweep(url), drop_in)
        seconds: list[list[float]] = [[] for _ in methods]
        for _ in range(1 + setup.runs * _TURNS_PER_RUN):
            for delete, each in zip(methods, seconds, strict=True):
                fill(server, f"{_PREFIX}page:", matches)
                start = time.perf_counter()
                delete("page:*")
                each.append(time.perf_counter() - start)
                expect_keys([server], _KEYS - matches)
    return [each[1:] for each in seconds]


def concurrent(setup: Setup) -> None:
    """Each of the threads deletes the keys of its own tenant."""
    gentle = keysweep.Pace(max_load=20)
    methods: dict[str, Callable[[str], _Delete]] = {
        _THEIRS: _django_redis,
        "keysweep": _keysweep,
        "keysweep, max_load=20": partial(_keysweep, pace=gentle),
    }
    works = {"small, over and over": _stream, "large": _once}
    print("| calls | method | time for each | p99 | idle p99 | server busy |")
    print("|---|---|---|---|---|---|")
    figures = {}
    for calls, work in works.items():
        runs = [
            {name: work(setup, how) for name, how in methods.items()} for _ in range(setup.runs)
        ]
        for name in methods:
            f, busy = medians([run[name][0] for run in runs]), median(run[name][1] for run in runs)
            waits = f"{f.p99_ms:.2f} ms | {f.idle_p99_ms:.2f} ms"
            print(f"| {calls} | {name} | {f.seconds * 1000:,.0f} ms | {waits} | {busy:.0%} |")
            figures[calls, name] = f, busy
    print()
    ours, theirs = (figures[next(iter(works)), name][0].seconds for name in ("keysweep", _THEIRS))
    case = f"{_CALLS} threads, each small call, against {_THEIRS}"
    report_target(case, f"{ours / theirs:.1f}x", "at most 3x", ours <= 3 * theirs)
    for (calls, name), (f, busy) in figures.items():
        if name != _THEIRS:
            most = (keysweep.Pace() if name == "keysweep" else gentle).max_load / 100
            report_latency(f"{name}, {calls}", f)
            target = f"at most {most:.0%}"
            report_target(f"{name}, {calls}, load", f"{busy:.0%}", target, busy <= most)


def _stream(setup: Setup, method: Callable[[str], _Delete]) -> tuple[Measurement, float]:
    """Each thread adds ten keys to the 1,000 and deletes them, again and again."""
    with Throwaway(setup.program) as server, redis.Redis.from_url(server.url) as client:
        fill(server, f"{_PREFIX}user:", _KEYS)
        delete = method(server.url)

        def work(tenant: int) -> list[float]:
            seconds, until = [], time.monotonic() + _STREAM_S
            while time.monotonic() < until:
                client.mset({f"{_PREFIX}{tenant}:{n}": "x" for n in range(10)})
                seconds += _timed(delete, tenant)
            return seconds

        figures = _in_threads(server, work)
        expect_keys([server], _KEYS)
        return figures


def _once(setup: Setup, method: Callable[[str], _Delete]) -> tuple[Measurement, float]:
    with Throwaway(setup.program) as server:
        for tenant in range(_CALLS):
            fill(server, f"{_PREFIX}{tenant}:", _LARGE_KEYS)
        fill(server, f"{_PREFIX}user:", _CALLS * _LARGE_KEYS * 2)
        figures = _in_threads(server, partial(_timed, method(server.url)))
        expect_keys([server], _CALLS * _LARGE_KEYS * 2)
        return figures


def _timed(delete: _Delete, tenant: int) -> list[float]:
    start = time.perf_counter()
    delete(f"{tenant}:*")
    return [time.perf_counter() - start]


def _in_threads(server: Throwaway, work: Callable[[int], list[float]]) -> tuple[Measurement, float]:
    """With the median time of one call, and how busy the server's main thread was."""
    seconds: list[float] = []
    cpu_s: list[float] = []

    def all_at_once() -> None:
        cpu_s.append(_cpu_s(server))
        with ThreadPoolExecutor(_CALLS) as pool:
            seconds.extend(s for each in pool.map(work, range(_CALLS)) for s in each)
        cpu_s.append(_cpu_s(server))

    figures = measure_work([server], all_at_once, idle_s=1.0)
    return replace(figures, seconds=median(seconds)), (cpu_s[1] - cpu_s[0]) / figures.seconds


def _cpu_s(server: Throwaway) -> float:
    info = server.info("cpu")
    return sum(float(info[f"used_cpu_{kind}_main_thread"]) for kind in ("sys", "user"))
