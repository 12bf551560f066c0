"""The preview, as a person reads it before saying yes."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial

from rich.text import Text

from keysweep import Preview, units
from keysweep.cli.views import terminal
from keysweep.cli.views.terminal import BLOCKS, cut, err, hint, note
from keysweep.keys.expiry import EXPIRIES_PER_SECOND
from keysweep.preview.estimate import Expiry
from keysweep.spec.kinds import MAX_SECONDS
from keysweep.text import show

_MAX_SHAPES = 10
_MAX_BIG_KEYS = 5
_COUNT_WIDTH = 20
_CURVE_WIDTH = 40

_row = partial(terminal.row, err)


def show_preview(preview: Preview, *, label: str, undo: str | None, show_keys: bool) -> None:
    if preview.parts:
        _show_parts(preview.parts)
    else:
        _row("Server", _servers(preview))
        keys = "" if preview.keys is None else f", {units.keys(preview.keys)}"
        _row("Database", f"db {preview.db}{keys}")
    if preview.unreachable:
        _row("Missing", Text("\n".join(preview.unreachable), "bold red"))
    _row(label, Text(preview.selection, "bold"))
    _row("Matches", _matches(preview))
    if preview.shapes and preview.matches:
        err.print(_shapes(preview, show_keys))
    if preview.rules:
        lines = [f"{counted(preview, count)}: {rule}" for rule, count in preview.rules.items()]
        _row("Rules", "\n".join(lines))
    spared = [f"{counted(preview, count)}: {why}" for why, count in preview.spared.items()]
    spared += [f"{counted(preview, n, 'key')}: {why}" for why, n in preview.spared_keys.items()]
    if spared:
        _row("Skips", "\n".join(spared))
    if kept := _kept(preview):
        _row("Keeps", kept)
    if preview.overwrites:
        newer = f"{counted(preview, preview.overwrites)} written since the backup"
        _row("Replaces", Text(newer, "bold red"))
    if preview.until_memory:
        _row("Until", _memory_goal(preview))
    if preview.expiry and preview.changes:
        _row("Expiry", _expiry(preview.expiry, preview.changes))
    if preview.measured:
        _row("Big keys", _big_keys(preview, show_keys))
    may_match = preview.matches or not preview.exact
    if preview.expected_seconds is not None and may_match and not preview.until_memory:
        _row("Time", _time(preview, preview.expected_seconds))
    if undo and may_match:
        _row("Undo", undo)
    for text in preview.hints:
        hint(text)
    for text in preview.notes:
        note(text)


def show_preview_event(preview: Preview) -> None:
    """It has masked keys only."""

    def without_keys(fields: list[tuple[str, object]]) -> dict[str, object]:
        return {name: value for name, value in fields if name not in ("examples", "name")}

    terminal.event("preview", **asdict(preview, dict_factory=without_keys))
    for text in preview.notes:
        note(text)


def _show_parts(parts: Sequence[Preview]) -> None:
    rows = [["Server", "db", "keys", "matches", ""]]
    for part in parts:
        matches = units.figure(part.matches, exact=part.exact)
        kind = part.servers[0].product
        if part.is_cluster:
            kind += f", a cluster of {units.keys(len(part.servers), 'shard')}"
        if sum((each.target, each.db) == (part.target, part.db) for each in parts) > 1:
            kind = part.selection  # which of the files of `enforce`
        keys = "?" if part.keys is None else f"{part.keys:,}"
        rows.append([part.target, str(part.db), keys, matches, kind])
    terminal.table(err, rows, 0, right=range(1, 4))


def _memory_goal(preview: Preview) -> str:
    is_one = len(preview.servers) == 1
    goal = f"used memory is down to {preview.until_memory}{'' if is_one else ' on each primary'}"
    if not preview.bytes_to_free:
        return f"{goal}, which it is already"
    return f"{goal}: {units.size(preview.bytes_to_free)} to free"


def _servers(preview: Preview) -> str:
    lines = terminal.server_lines([f"{s.address}  {s.product}, {s.role}" for s in preview.servers])
    if preview.is_cluster:
        return f"a cluster, {units.keys(len(preview.servers), 'shard')} reached\n{lines}".rstrip()
    return lines


def _kept(preview: Preview) -> str:
    lines = [] if preview.lowest_kept is None else [f"scores from {preview.lowest_kept:.17g} up"]
    if (oldest := preview.oldest_kept) is not None:
        moment = datetime.fromtimestamp(min(oldest, 3 * MAX_SECONDS), UTC)  # an id can be anything
        lines.insert(0, f"entries from {moment:%Y-%m-%d %H:%M:%S} UTC on")
    return "\n".join(line + ("" if preview.exact else " (estimated)") for line in lines)


def counted(preview: Preview, count: int, unit: str | None = None, mark: str = "~") -> str:
    number = units.figure(count, exact=preview.exact, mark=mark)
    return f"{number} {units.plural(unit or preview.unit, count)}"


def _matches(preview: Preview) -> Text:
    sampled = units.keys(preview.examined, preview.unit) if preview.examined else "few"
    if not preview.matches:
        if preview.exact:
            return Text(f"none in {preview.whole} (counted)")
        return Text(f"none among the {sampled} sampled; the rest may hold some")
    text = Text(counted(preview, preview.matches), "bold")
    if preview.in_keys:
        text.append(f" from {counted(preview, preview.in_keys, 'key')}", "bold")
    if preview.total:
        share = min(1.0, preview.matches / preview.total)
        percent = "under 1%" if share < 0.01 else f"{'' if preview.exact else '~'}{share:.0%}"
        is_alarming = share > 0.9 and preview.total == preview.keys
        own = "'" if preview.whole.endswith("s") else "'s"
        size = "" if preview.total == preview.keys else f"{own} {preview.total:,}"
        text.append(f", {percent} of {preview.whole}{size}", "bold red" if is_alarming else "")
    return text.append(" (counted)" if preview.exact else " (estimated from a sample)", "dim")


def _expiry(expiry: Expiry, keys: int) -> Text:
    """Expiries a second over time: the --spread window, widened by the length of the run."""
    ramp_s = min(expiry.window_seconds, expiry.drift_seconds)
    length_s = expiry.window_seconds + expiry.drift_seconds
    moments = [length_s * (at + 0.5) / _CURVE_WIDTH for at in range(_CURVE_WIDTH)]
    heights = [min(1.0, min(t, length_s - t) / ramp_s) if ramp_s else 1.0 for t in moments]
    first, last = f"in {units.duration(expiry.first_seconds)}", f"{units.duration(length_s)} later"
    is_storm = expiry.peak_per_second > 2 * EXPIRIES_PER_SECOND
    spread = f"spread over {units.duration(expiry.window_seconds)}"
    if keys < _CURVE_WIDTH:  # too few to make a curve, or a load
        return Text(f"{first}, {spread}" if expiry.window_seconds >= 1 else first)
    text = Text(f"{spread if expiry.window_seconds else 'not spread'}, at most about ")
    rate = f"{units.rounded(max(1, round(expiry.peak_per_second)))} a second on a node"
    if is_storm:
        text.append(f"{rate}; other clients will notice", "bold red")
    else:
        text.append(rate)
    for line, floor in ((1, " "), (0, "▁")):
        bars = "".join(BLOCKS[min(8, max(0, round(16 * height) - 8 * line))] for height in heights)
        text.append(f"\n{floor * 4}{bars}{floor * 4}", "red" if is_storm else "green")
    return text.append(f"\n    {first}{last:>{_CURVE_WIDTH - len(first)}}", "dim")


def _shapes(preview: Preview, show_keys: bool) -> Text:
    def count(keys: int, *, exact: bool) -> str:
        return f"{units.figure(keys, exact=exact):>{_COUNT_WIDTH}}  "

    shown = preview.shapes[:_MAX_SHAPES]
    width = max(len(cut(shape.shape)) for shape in shown)
    lines = []
    for shape in shown:
        examples = map(show, shape.examples) if show_keys else shape.masked_examples
        others = [cut(example) for example in dict.fromkeys(examples) if example != shape.shape]
        lines.append(
            Text.assemble(count(shape.keys, exact=shape.exact), (cut(shape.shape), "cyan"))
        )
        if others and _COUNT_WIDTH + width + len(others[0]) + 4 <= err.width:
            lines[-1].append(" " * (width - len(cut(shape.shape)) + 2) + others.pop(0), "dim")
        lines += [Text(" " * (_COUNT_WIDTH + 2) + example, "dim") for example in others]
    if rest := preview.shapes[_MAX_SHAPES:]:
        keys = count(sum(shape.keys for shape in rest), exact=all(shape.exact for shape in rest))
        lines.append(Text(f"{keys}in {len(rest)} more shapes"))
    return Text("\n").join(lines)


def _time(preview: Preview, seconds: float) -> str:
    text = "under a second" if seconds < 1 else f"about {units.duration(round(seconds))}"
    if preview.max_time and seconds > preview.max_time:
        return f"{text}, but --max-time stops it after {units.duration(preview.max_time)}"
    if preview.max_keys and preview.changes > preview.max_keys:
        return f"{text}, until --max-keys stops it at {preview.max_keys:,}"
    return text


def _big_keys(preview: Preview, show_keys: bool) -> Text:
    is_all = preview.exact and preview.measured >= preview.matches
    among = "" if is_all else f" among the {preview.measured:,} measured"
    if not preview.big_keys:
        return Text(f"none{among}")
    lines = [f"{len(preview.big_keys):,} of 1 MB or more{among}"]
    for key in preview.big_keys[:_MAX_BIG_KEYS]:
        name = show(key.name) if show_keys else key.masked_name
        lines.append(f"{units.size(key.bytes_used):>9}  {key.type}  {cut(name)}")
    return Text("\n".join(lines), "yellow")
