"""Progress on stderr: live on a terminal, a plain line every few seconds, or events as JSON."""

import re
from dataclasses import asdict
from typing import Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from keysweep import NodeReport, Progress, Steering, units
from keysweep.cli.views.outcome import outcome
from keysweep.cli.views.terminal import err, event, notice_hang_up, shows_events, writing

_LIVE_EVERY_S = 0.25
_PLAIN_EVERY_S = 3.0
_EVENT_EVERY_S = 1.0
_MAX_ROWS = 12


class ProgressView:
    def __init__(
        self, done_word: str, *, counts_matches: bool = False, may_be_live: bool = True
    ) -> None:
        self._done_word = done_word
        self._counts_matches = counts_matches
        is_live = may_be_live and err.progress_mode == "auto"
        self._live = (
            _new_live() if is_live and err.is_terminal and not err.is_dumb_terminal else None
        )
        self._every_s = _LIVE_EVERY_S if self._live else _PLAIN_EVERY_S
        self._shown_at_s = 0.0
        self._events = _Events() if shows_events() else None
        self.steering = Steering()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
        if self._events:
            self._events.show_steering(self.steering)

    def clear(self) -> None:
        if self._live:
            with writing():
                self._live.stop()
            self._live = _new_live()  # one that starts again would erase what was printed between

    def show(self, progress: Progress) -> None:
        outcome.keep_progress(progress)
        notice_hang_up()
        if self._events:
            self._events.show_steering(self.steering)
            self._events.show(progress)
            return
        if err.progress_mode == "none" or progress.seconds - self._shown_at_s < self._every_s:
            return
        self._shown_at_s = progress.seconds
        if self._live:
            self._live.update(self._live_view(progress))
            with writing():
                self._live.start()
                self._live.refresh()
        else:
            err.print(self._line(progress))

    def _totals(self, progress: Progress) -> str:
        done = progress.matched if self._counts_matches else progress.changed
        word = self._done_word
        if progress.dry_run:
            done, word = progress.matched, "matched"
        parts = [f"{progress.fraction:.0%}", f"{done:,} {word}"]
        parts.append(f"{progress.keys_per_second:,.0f}/s")
        if progress.seconds_left is not None:
            parts.append(f"{units.duration(max(1, round(progress.seconds_left)))} left")
        if progress.pass_number > 1:
            parts.append(f"pass {progress.pass_number}")
        return "  ".join(parts)

    def _line(self, progress: Progress) -> str:
        parts = [self._totals(progress)]
        if progress.nodes:
            parts.append(_latency(max(progress.nodes, key=lambda node: node.latency_seconds)))
        parts += [f"{node.address} {node.holdup}" for node in _rows(progress) if node.holdup]
        return "  ".join(parts + [f"waiting for {gap}" for gap in progress.waiting_for])

    def _live_view(self, progress: Progress) -> RenderableType:
        head = Table.grid(padding=(0, 2))
        head.add_row(ProgressBar(1, progress.fraction, width=24), Text(self._totals(progress)))
        rows = Table.grid(padding=(0, 2))
        is_alone = len(progress.nodes) == 1
        for node in _rows(progress):
            state = Text("done" if node.complete else _latency(node), "dim")
            if node.holdup:
                state.append("\n" + node.holdup, "not dim yellow")
            if is_alone:
                rows.add_row(Text(node.address, "dim"), state)
            else:
                bar = ProgressBar(1, node.fraction, width=10)
                rows.add_row(Text(node.address, "dim"), bar, f"{node.matched:>10,}", state)
        waiting = [
            Text(f"waiting for {gap}", "yellow", no_wrap=False) for gap in progress.waiting_for
        ]
        return Group(head, rows, *waiting)


def _new_live() -> Live:
    return Live(
        console=Console(stderr=True),  # unlike `err`, it wraps what is too long
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


class _Events:
    def __init__(self) -> None:
        self._shown_at_s = -_EVENT_EVERY_S
        self._steered = 0
        self._holdups: dict[str, str] = {}  # by node, without their numbers, which always change

    def show_steering(self, steering: Steering) -> None:
        for each in steering.orders.history[self._steered :]:
            self._steered += 1
            event("steering", action=each.action, pace=each.pace)

    def show(self, progress: Progress) -> None:
        for node in progress.nodes:
            kind = re.sub(r"[\d.,]", "", node.holdup or "")
            if kind != self._holdups.get(node.address, ""):
                self._holdups[node.address] = kind
                event("throttle", node=node.address, reason=node.holdup)
        if progress.seconds - self._shown_at_s >= _EVENT_EVERY_S:
            self._shown_at_s = progress.seconds
            event("progress", **asdict(progress))


def _rows(progress: Progress) -> list[NodeReport]:
    if len(progress.nodes) <= _MAX_ROWS:
        return list(progress.nodes)
    return sorted(progress.nodes, key=lambda node: (not node.holdup, node.fraction))[:_MAX_ROWS]


def _latency(node: NodeReport) -> str:
    now, baseline = map(units.duration, (node.latency_seconds, node.baseline_seconds))
    return f"latency {now} (baseline {baseline})"
