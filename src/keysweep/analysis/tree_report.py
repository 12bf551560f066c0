"""The tree of shapes as it is shown: ids are masked, and groups of one are flattened."""

from collections import Counter

from keysweep.analysis.key_stats import NO_TTL, TTL_EDGES_S, Usage
from keysweep.analysis.report import LargestKey, ShapeReport
from keysweep.keys.shapes import Shape
from keysweep.text import show

_TTL_BINS = [*TTL_EDGES_S, "more"]

_Part = tuple[ShapeReport, Usage]


def tree_report(top: Shape[Usage], *, show_keys: bool) -> ShapeReport:
    return _group("*", _below(top, show_keys))[0]


def largest_of(shape: Shape[Usage], usage: Usage, *, show_keys: bool) -> LargestKey:
    size, type, name = usage.largest
    shown = show(name) if show_keys else shape.masked(name)
    return LargestKey(name=shown, type=type, memory_bytes=size)


def _below(parent: Shape[Usage], show_keys: bool) -> list[_Part]:
    parts = []
    for shape in parent.children():
        if usage := shape.branches[-1].load:
            largest = largest_of(shape, usage, show_keys=show_keys)
            parts.append((_report(str(shape), usage, largest), usage))
        if len(lower := _below(shape, show_keys)) > 1:
            lower = [_group(show(shape.text + shape.separator + b"*"), lower)]
        parts += lower
    return parts


def _group(text: str, parts: list[_Part]) -> _Part:
    whole = Usage()
    for _, usage in parts:
        whole.extend(usage)
    children = sorted((r for r, _ in parts), key=lambda r: (-r.memory_bytes, -r.keys, r.shape))
    largest = max(
        (child.largest for child in children if child.largest),
        key=lambda key: key.memory_bytes,
        default=None,
    )
    return _report(text, whole, largest, tuple(children)), whole


def _report(
    text: str, usage: Usage, largest: LargestKey | None, children: tuple[ShapeReport, ...] = ()
) -> ShapeReport:
    everything, permanent = usage.amount(), usage.amount(has_ttl=False)
    types = Counter({type: round(usage.amount(type=type).keys) for type in sorted(usage.types)})
    ttls = dict.fromkeys(_TTL_BINS, 0.0)
    for (_, ttl), amount in usage.by_type_and_ttl.items():
        if ttl != NO_TTL:
            ttls[_TTL_BINS[ttl]] += amount.keys
    return ShapeReport(
        shape=text,
        keys=round(everything.keys),
        keys_error=everything.keys_error,
        memory_bytes=round(everything.memory),
        memory_error=everything.memory_error,
        no_ttl=round(permanent.keys),
        no_ttl_error=permanent.keys_error,
        no_ttl_bytes=round(permanent.memory),
        no_ttl_bytes_error=permanent.memory_error,
        field_ttls=round(usage.with_field_ttls.keys),
        types=dict(types.most_common()),
        ttls={label: round(keys) for label, keys in ttls.items()},
        largest=largest,
        children=children,
    )
