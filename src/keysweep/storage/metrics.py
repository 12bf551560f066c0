"""A run's state for Prometheus: in a file for node_exporter, or sent to a Pushgateway."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import basic_auth_handler
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.storage.files import read_text, require_creatable

_STATUSES = ("running", "paused", "complete", "incomplete", "failed", "refused")
_LAST_SUCCESS = "last_success_timestamp_seconds"
_PUSH_EVERY_S, _PUSH_TIMEOUT_S = 15, 3
_GATEWAY = re.compile(
    r"(?P<scheme>https?://)?(?:(?P<user>[^:/@]*):(?P<password>[^/]*)@)?"
    r"(?P<place>(?:[\w.-]+|\[[\w:.]+\])(?::\d{1,5})?(?:/(?!metrics\b)[\w.-]+)*)"
    r"(?:/metrics/job/(?P<job>[\w.:-]+))?/?",
    re.ASCII,
)
# For each list that a run may have: the label, and the help for each of its figures.
_TABLES = {
    "rule": {
        "violations": "The keys that break the rule, after any changes.",
        "changes": "The keys that were changed to obey the rule.",
    },
    "prefix": {
        "keys": "The keys with the prefix.",
        "bytes": "Their memory.",
        "no_ttl_bytes": "The memory of those that never expire.",
    },
}


class _Metrics(Collector):
    """It is given the fields of a run's record. `write` raises OSError."""

    _run: Mapping[str, Any] = {}
    _name = ""
    _succeeded_at: float | None = None

    def collect(self) -> Iterator[GaugeMetricFamily]:
        run, gauge = self._run, self._gauge
        is_live = not run["ended_at"]
        statuses = {(status,): status == run["status"] for status in _STATUSES}
        yield gauge("status", "1 for the status that the run has.", statuses, "status")
        yield gauge("progress_ratio", "How much of the scan is done.", run["fraction"])
        keys = {(name,): run[name] for name in ("changed", "gone", "unknown")}
        keys |= {(name,): sum(run[name].values()) for name in ("skipped", "failed")}
        yield gauge("keys", "The matching keys so far, by what became of them.", keys, "outcome")
        if "violations" in run:
            yield gauge("violations", "The policy's rules that keys break.", run["violations"])
        for label, figures in _TABLES.items():
            rows = run.get(f"by_{label}", {})
            for name, help in figures.items():
                if values := {(text,): row[name] for text, row in rows.items() if name in row}:
                    yield gauge(f"{label}_{name}", help, values, label)
        yield gauge("keys_per_second", "Over the last five seconds.", run["keys_per_second"])
        if run["seconds_left"] is not None:
            yield gauge("remaining_seconds", "An estimate.", run["seconds_left"])
        nodes = {node["address"]: node for node in run["nodes"]}
        for name, field, help in (
            ("batch_seconds", "batch_seconds", "The server's time for a recent batch."),
            ("slowest_batch_seconds", "worst_step_seconds", "The same, for the slowest batch."),
            ("round_trip_seconds", "latency_seconds", "How quickly the node answers."),
        ):
            yield gauge(name, help, {(at,): node[field] for at, node in nodes.items()}, "node")
        # Numbers in a label would make a new series every second.
        reasons = {
            (at, re.sub(r"\d[\d.,]*", "N", node["holdup"].replace(at, "the node"))): 1
            for at, node in nodes.items()
            if node["holdup"] and is_live
        }
        yield gauge("throttled", "Why a node is slowed or paused.", reasons, "node", "reason")
        started_at = datetime.fromisoformat(run["started_at"]).timestamp()
        yield gauge("start_timestamp_seconds", "When the run began.", started_at)
        yield gauge("update_timestamp_seconds", "When these metrics were written.", time.time())
        if self._succeeded_at is not None:
            yield gauge(_LAST_SUCCESS, "When a run last succeeded; 0 is never.", self._succeeded_at)

    def _gauge(
        self, name: str, help: str, values: float | Mapping[Any, float], *labels: str
    ) -> GaugeMetricFamily:
        """node_exporter refuses two files with the same series, so each has its file's name."""
        family = GaugeMetricFamily(f"keysweep_{name}", help, labels=["name", "operation", *labels])
        own = [self._name, self._run["operation"]]
        for words, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric([*own, *words], float(value))
        return family


def _is_success(run: Mapping[str, Any]) -> bool:
    return run["status"] == "complete" and not (run["dry_run"] or run.get("violations"))


class _File(_Metrics):
    def __init__(self, path: FilePath) -> None:
        self._path = Path(path).absolute()
        self._name = self._path.stem.encode(errors="replace").decode()
        require_creatable(self._path)
        try:
            self._read_last_success()
        except (RefusedError, ValueError):
            raise RefusedError(
                f"{opt.METRICS_FILE} would replace {self._path}, which keysweep did not write; "
                "give a new name that ends in .prom"
            ) from None

    def _read_last_success(self) -> float:
        if not os.path.lexists(self._path):
            return 0.0
        if not self._path.is_file():
            raise ValueError
        families = text_string_to_metric_families(read_text(self._path))
        values = {sample.name: sample.value for each in families for sample in each.samples}
        if not all(name.startswith("keysweep_") for name in values):
            raise ValueError
        return values.get(f"keysweep_{_LAST_SUCCESS}", 0.0)

    def write(self, run: Mapping[str, Any]) -> None:
        if _is_success(run):
            self._succeeded_at = time.time()
        elif run["ended_at"] or not self._run:  # another run may have ended meanwhile
            try:
                self._succeeded_at = max(self._succeeded_at or 0, self._read_last_success())
            except (RefusedError, ValueError):
                raise OSError(0, "another program has replaced it") from None
        self._run = run
        prometheus.write_to_textfile(str(self._path), self)


class _Pushgateway(_Metrics):
    """Only a success replaces its whole group, so the gateway keeps the time of the last one."""

    def __init__(self, url: str) -> None:
        if not (found := _GATEWAY.fullmatch(url)):  # it may hold a password, so it is not shown
            raise opt.PUSHGATEWAY.refusal(
                "takes a URL such as http://HOST:9091, or http://HOST:9091/metrics/job/NAME"
            )
        self._url, self._job = (found["scheme"] or "http://") + found["place"], found["job"]
        user, password = (text and unquote(text) for text in found.group("user", "password"))
        self._handler = partial(basic_auth_handler, username=user, password=password)
        self._due_at = 0.0

    def write(self, run: Mapping[str, Any]) -> None:
        if not run["ended_at"] and (not run["target"] or time.monotonic() < self._due_at):
            return
        self._due_at = time.monotonic() + _PUSH_EVERY_S
        # A job with no name goes by its server, so that one's success cannot hide another's end.
        self._name = self._job or run["target"] + (f"/{run['db']}" if run["db"] else "")
        # What holds only for a moment would stay in the gateway after a run that fails.
        nodes = [node | {"holdup": None} for node in run["nodes"]]
        self._run = {**run, "nodes": nodes, "seconds_left": None}
        if _is_success(run):
            self._succeeded_at = time.time()
        push = prometheus.push_to_gateway if _is_success(run) else prometheus.pushadd_to_gateway
        self._send(partial(push, registry=self), self._name)
        if run["ended_at"] and run["target"] and not self._job:
            self._send(prometheus.delete_from_gateway, "")  # of a run that never knew its server

    def _send(self, request: Any, name: str) -> None:
        group = {"name": name, "operation": self._run["operation"]}
        settings = {"grouping_key": group, "timeout": _PUSH_TIMEOUT_S, "handler": self._handler}
        try:
            request(self._url, self._job or "keysweep", **settings)
        except OSError as error:
            raise OSError(0, str(getattr(error, "reason", error))) from None
        except (HTTPException, ValueError, OverflowError):
            raise OSError(0, "no HTTP server answers at that URL") from None


BY_OPTION = {opt.METRICS_FILE.name: _File, opt.PUSHGATEWAY.name: _Pushgateway}
