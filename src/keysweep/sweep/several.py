"""Taking a step in each database of a call, and adding up their previews, progress and results."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from keysweep.client.link import UnavailableError
from keysweep.engine.control import StoppedError
from keysweep.engine.events import Counts, NodeReport, Progress, Result, total
from keysweep.errors import FailedError, RefusedError
from keysweep.preview.estimate import Preview, ShapeSummary
from keysweep.sweep.change import Change
from keysweep.sweep.databases import CHANGED_SINCE, side_by_side
from keysweep.sweep.operation import Operation, stopped_early
from keysweep.sweep.verdict import Evidence, located, verdict

T = TypeVar("T")
Part = TypeVar("Part", bound=Operation)


def usable(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if part.is_usable]


def missing(parts: Sequence[Operation]) -> list[str]:
    return [located(str(p.database), str(p.evidence.error)) for p in parts if not p.is_usable]


def each(parts: Sequence[Part], step: Callable[[Part], None], *, is_opening: bool = False) -> None:
    """Of several, one that fails is left out and the rest go on. A refusal refuses the whole."""
    journal, parts = parts[0].journal, usable(parts)
    if not parts[0].is_several:
        _take(step, parts[0])
        return
    latest: dict[Operation, Counts] = {}
    began_at_s = journal.control.elapsed_s

    def take_turn(part: Part) -> None:
        part.on_progress = partial(latest.__setitem__, part) if parts[1:] else journal.on_progress
        try:
            _take(partial(_in_turn, step, is_opening=is_opening), part)
        except (FailedError, RefusedError) as error:
            if isinstance(error, RefusedError) and not journal.is_changing:
                raise RefusedError(f"{part.database}: {error}") from None
            part.evidence = Evidence(error=FailedError(str(error)))  # others may be done by now
        finally:
            part.set_aside()
            gc.collect(1)  # its workers are cycles of few objects, which hold much memory
        latest[part] = Counts(**total([latest.get(part, part.counts)]))

    def tick() -> None:
        if parts[1:] and not is_opening:
            journal.on_progress(_progress(parts, dict(latest), began_at_s))

    try:
        side_by_side(parts, lambda part: part.database.server, take_turn, journal.control, tick)
    finally:
        tick()


def _in_turn(step: Callable[[Part], None], part: Part, *, is_opening: bool) -> None:
    part.control.raise_if_stopped()
    if not is_opening:
        part.take_up()
    step(part)


def _take(step: Callable[[Part], None], part: Part) -> None:
    try:
        try:
            step(part)
        except UnavailableError as error:  # outside a run, which knows how to wait
            part.control.raise_if_stopped()
            raise FailedError(
                f"a server was lost before the run began, and nothing was changed: {error}"
            ) from None
    except StoppedError as error:
        part.evidence = stopped_early(error)


def test_again(parts: list[Change]) -> None:
    """A database's own test of completeness was not last of all, if others went on."""

    def test(part: Change) -> None:
        target = part.job.target
        if part.is_done and all(node.info for node in target.nodes):  # else there is no telling
            snapshot = target.topology.take_snapshot({})
            part.set_aside()
            then, now = (
                {node.id: (node.run_id, node.history) for node in nodes}
                for nodes in (target.nodes, snapshot.nodes)
            )
            if snapshot.gaps or now != then:
                part.add_evidence(moved=CHANGED_SINCE)

    # A run that must end now, and will not exit 0 anyway, need not wait for this.
    if parts[1:] and (all(part.is_done for part in parts) or not parts[0].control.stop_reason()):
        side_by_side(parts, lambda part: part.database.server, test, parts[0].control)


def _progress(
    parts: Sequence[Operation], latest: Mapping[Operation, Counts], began_at_s: float
) -> Progress:
    now_s = parts[0].control.elapsed_s
    running = {part: each for part, each in latest.items() if isinstance(each, Progress)}
    done = sum((p.database.keys + 1) * (running[p].fraction if p in running else 1) for p in latest)
    fraction = done / sum(part.database.keys + 1 for part in parts)
    return Progress(
        **total(latest[p] if p in running or not p.fields else p.counts for p in latest),
        fraction=fraction,
        seconds=now_s,
        seconds_left=(now_s - began_at_s) * (1 - fraction) / fraction if fraction else None,
        keys_per_second=sum(each.keys_per_second for each in running.values()),
        pass_number=max((each.pass_number for each in running.values()), default=1),
        nodes=tuple(n for p, each in running.items() for n in _nodes(each, p.database.access.db)),
        waiting_for=tuple(gap for each in running.values() for gap in each.waiting_for),
    )


def _nodes(report: Progress | Result, db: int | None) -> Iterable[NodeReport]:
    return (replace(node, address=f"{node.address}/{db}") for node in report.nodes)


def whole_result(parts: Sequence[Operation], moved: str | None = None) -> Result:
    if not (first := parts[0]).is_several:
        return first.result(first.journal.judge(first.evidence))
    evidence = Evidence(parts=tuple((str(p.database), p.evidence) for p in parts), moved=moved)
    results = [
        replace(
            p.result(verdict(p.evidence).fields), target=p.database.access.name, db=p.database.db
        )
        for p in parts
    ]
    sums: dict[str, Any] = {
        name: combine(getattr(result, name) for result in results)
        for combine, names in (
            (sum, "created_meanwhile would_change"),
            (_sum_known, "freed_bytes rss_freed_bytes in_keys"),
            (max, "worst_step_seconds passes dry_run resumed resumable"),
        )
        for name in names.split()
    }
    sums["resumable"] &= any(result.status != "complete" for result in results)
    return first.result_type(
        **total(results),
        **first.journal.judge(evidence),
        **sums,
        nodes=tuple(node for result in results for node in _nodes(result, result.db)),
        seconds=first.control.elapsed_s,
        notes=_each_once(r.notes for r in results) if first.writes else _located(parts, results),
        parts=tuple(results),
    )


def _located(parts: Sequence[Operation], results: Sequence[Result]) -> tuple[str, ...]:
    """A note names its database, unless it holds for all of them."""
    common = set(results[0].notes).intersection(*(result.notes for result in results))
    return _each_once(
        [note if note in common or where in note else f"{where}: {note}" for note in result.notes]
        for where, result in zip((str(part.database) for part in parts), results, strict=True)
    )


def _sum_known(numbers: Iterable[int | None]) -> int | None:
    known = [number for number in numbers if number is not None]
    return sum(known) if known else None


def _least_known(numbers: Iterable[float | None]) -> float | None:
    return min((number for number in numbers if number is not None), default=None)


def _each_once(groups: Iterable[Iterable[T]]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(each for group in groups for each in group))


def whole_preview(parts: Sequence[Change], previews: Mapping[Change, Preview]) -> Preview:
    """Its hints become notes of the result."""
    (first, found), every = next(iter(previews.items())), list(previews.values())
    if first.is_several:
        found = _sum_of(every, missing(parts))
    for hint in found.hints:
        first.note(hint)
    return found


def _sum_of(parts: Sequence[Preview], unreachable: Iterable[str]) -> Preview:
    """`unreachable` are the servers that could not be previewed."""
    matching = [part for part in parts if part.matches]
    by_server: dict[str, list[Preview]] = {}
    for part in parts:
        by_server.setdefault(part.target, []).append(part)
    servers = by_server.values()
    is_all_known = None not in (part.total for part in parts)
    expiries = [part.expiry for part in parts if part.expiry and part.changes]
    return replace(
        parts[0],
        servers=tuple({s.address: s for part in parts for s in part.servers}.values()),
        unreachable=_each_once([unreachable, *(part.unreachable for part in parts)]),
        keys=_sum_known(part.keys for part in parts),
        whole=parts[0].whole.replace("the database", "the databases"),
        total=_sum_known(part.total for part in parts) if is_all_known else None,
        matches=sum(part.matches for part in parts),
        changes=sum(part.changes for part in parts),
        spared=dict(sum((Counter(part.spared) for part in parts), Counter())),
        rules={rule: sum(part.rules[rule] for part in parts) for rule in parts[0].rules},
        busiest_node_changes=max(part.busiest_node_changes for part in parts),
        exact=all(part.exact for part in parts),
        examined=sum(part.examined for part in parts),
        shapes=_shapes(parts),
        big_keys=tuple(sorted(_each_once(p.big_keys for p in parts), key=lambda k: -k.bytes_used)),
        measured=sum(part.measured for part in parts),
        expected_seconds=max(sum(p.expected_seconds or 0 for p in each) for each in servers),
        # That nothing matches in one database needs no explaining if something does in another.
        hints=_each_once(part.hints for part in matching or parts),
        notes=_each_once(part.notes for part in parts),
        expiry=max(expiries, key=lambda expiry: expiry.peak_per_second, default=None),
        in_keys=_sum_known(part.in_keys for part in parts),
        spared_keys=dict(sum((Counter(part.spared_keys) for part in parts), Counter())),
        oldest_kept=_least_known(part.oldest_kept for part in parts),
        lowest_kept=_least_known(part.lowest_kept for part in parts),
        overwrites=sum(part.overwrites for part in parts),
        bytes_to_free=sum(each[0].bytes_to_free for each in servers),
        target=", ".join(by_server),
        parts=tuple(parts),
    )


def _shapes(parts: Sequence[Preview]) -> tuple[ShapeSummary, ...]:
    shapes: dict[str, ShapeSummary] = {}
    for shape in (shape for part in parts for shape in part.shapes):
        if same := shapes.get(shape.shape):
            shape = replace(same, keys=same.keys + shape.keys, exact=same.exact and shape.exact)
        shapes[shape.shape] = shape
    return tuple(sorted(shapes.values(), key=lambda shape: -shape.keys))
