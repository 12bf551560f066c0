"""`--metrics-file`: a run's state, for node_exporter's textfile collector."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath
from keysweep.storage.files import read_text, require_creatable

_STATUSES = ("running", "paused", "complete", "incomplete", "failed", "refused")
_LAST_SUCCESS = "last_success_timestamp_seconds"


class MetricsFile(Collector):
    """It is given the fields of a run's record."""

    def __init__(self, path: FilePath) -> None:
        self._path = Path(path).absolute()
        self._run: Mapping[str, Any] = {}
        self._succeeded_at = 0.0

    def check(self) -> None:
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
        """Raises OSError."""
        if run["status"] == "complete" and not (run["dry_run"] or run.get("violations")):
            self._succeeded_at = time.time()
        elif run["ended_at"] or not self._run:  # another run may have ended meanwhile
            try:
                self._succeeded_at = max(self._succeeded_at, self._read_last_success())
            except (RefusedError, ValueError):
                raise OSError(0, "another program has replaced it") from None
        self._run, registry = run, CollectorRegistry()
        registry.register(self)
        write_to_textfile(str(self._path), registry)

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
        yield gauge("update_timestamp_seconds", "When this file was written.", time.time())
        yield gauge(_LAST_SUCCESS, "When a run last succeeded; 0 is never.", self._succeeded_at)

    def _gauge(
        self, name: str, help: str, values: float | Mapping[Any, float], *labels: str
    ) -> GaugeMetricFamily:
        """node_exporter refuses two files with the same series, so each has its file's name."""
        family = GaugeMetricFamily(f"keysweep_{name}", help, labels=["name", "operation", *labels])
        own = [self._path.stem.encode(errors="replace").decode(), self._run["operation"]]
        for words, value in values.items() if isinstance(values, Mapping) else [((), values)]:
            family.add_metric([*own, *words], float(value))
        return family
