"""Durations, sizes and counts, as people type and read them."""

import math
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from itertools import pairwise
from typing import overload

from keysweep.errors import RefusedError
from keysweep.text import show, to_bytes

_ROUND_TTLS = "1m 5m 10m 15m 30m 1h 2h 6h 12h 1d 2d 7d 14d 30d 90d 365d".split()  # noqa: SIM905


_SECOND_NS = 10**9
_DAY_NS = 86_400 * _SECOND_NS
# Units are looked up whole. Any other word is refused, since "2 billion" is not 2 bytes.
_NANOSECONDS = {
    name: nanoseconds
    for names, nanoseconds in (
        ("ns", 1),
        ("us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec usecs", 1000),
        ("ms msec msecs millisecond milliseconds", 1_000_000),
        ("s sec secs second seconds", _SECOND_NS),
        ("m min mins minute minutes", 60 * _SECOND_NS),
        ("h hr hrs hour hours", 3600 * _SECOND_NS),
        ("d day days", _DAY_NS),
        ("w week weeks", 7 * _DAY_NS),
        ("y year years", 365 * _DAY_NS),
    )
    for name in names.split()
}
_BYTES = {
    name: count
    for names, count in (
        ("b byte bytes", 1),
        ("k kb kilobyte kilobytes", 10**3),
        ("m mb megabyte megabytes", 10**6),
        ("g gb gigabyte gigabytes", 10**9),
        ("t tb terabyte terabytes", 10**12),
        ("ki kib kibibyte kibibytes", 1 << 10),
        ("mi mib mebibyte mebibytes", 1 << 20),
        ("gi gib gibibyte gibibytes", 1 << 30),
        ("ti tib tebibyte tebibytes", 1 << 40),
    )
    for name in names.split()
}
_TERM = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+) *([^0-9. ]*) *")  # a number and its unit


@overload
def seconds_of(duration: float | timedelta) -> float: ...
@overload
def seconds_of(duration: None) -> None: ...
def seconds_of(duration: float | timedelta | None) -> float | None:
    """The library takes a duration as a number of seconds or as a timedelta."""
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def parse_duration(option: str, text: str) -> float:
    """In seconds. A bare number is refused: `1` could mean a second or a millisecond."""
    if text.isdigit() and text.isascii() and text.strip("0") and len(text) < 12:
        raise RefusedError(
            f"{option} {text} is not a duration; add a unit: {text}s, {text}m, {text}h or {text}d"
        )
    try:
        return _seconds(text.strip())
    except (KeyError, ValueError, OverflowError):
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a duration; "
            "write one like 500us, 2ms, 90s, 1h30m or 7d"
        ) from None


def _terms(text: str) -> list[tuple[str, str]]:
    if not text or _TERM.sub("", text):
        raise ValueError(text)
    return _TERM.findall(text)


def _seconds(text: str) -> float:
    unsigned = text[1:] if text.startswith(("+", "-")) else text
    if unsigned == "0":
        return 0.0
    terms = [(float(number), _NANOSECONDS[unit]) for number, unit in _terms(unsigned)]
    if any(first[1] <= second[1] for first, second in pairwise(terms)):  # 1m1h is a slip
        raise ValueError(text)
    nanoseconds = sum(number * unit for number, unit in terms) * (-1 if text[0] == "-" else 1)
    return timedelta(microseconds=nanoseconds / 1000).total_seconds()


def parse_size(option: str, text: str) -> int:
    """In bytes. KB is 1000 bytes, and KiB is 1024."""
    try:
        return _bytes(text.strip())
    except (KeyError, ValueError, OverflowError):
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a size; write one like 500KB, 10MB or 1GiB"
        ) from None


def _bytes(text: str) -> int:
    ((number, unit),) = _terms(text)
    each = _BYTES[unit.lower() or "b"]
    return int(float(number) * each) if "." in number and each > 1 else int(number) * each


def parse_percent(option: str, text: str) -> float:
    found = _TERM.fullmatch(text.strip())
    if not found or found[2] != "%" or float(found[1]) > 100:
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a percentage up to 100%; write one like 80%"
        )
    return float(found[1])


def parse_moment(option: str, text: str) -> datetime | float:
    """Unix time, or ISO 8601. Eight digits could be either, and are read as Unix time."""
    try:
        return float(text) if re.fullmatch(r"-?[0-9.]+", text) else datetime.fromisoformat(text)
    except ValueError:
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a time; "
            "write one like 2030-01-31T23:00:00Z, or Unix time in seconds"
        ) from None


def utc_text(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"


def duration(seconds: float) -> str:
    if seconds < 0.1:
        return f"{seconds * 1000:.{2 if seconds < 0.001 else 1}f} ms"
    if seconds < 59.5:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours < 48 else f"{hours / 24:.1f} days"


def exact_duration(seconds: float) -> str:
    """As `parse_duration` reads it."""
    nanoseconds = round(seconds * 1e6) * 1000
    unit = next(u for u in ("d", "h", "m", "s", "ms", "us") if nanoseconds % _NANOSECONDS[u] == 0)
    return f"{nanoseconds // _NANOSECONDS[unit]}{unit}" if nanoseconds else "0"


def whole_units(seconds: float, least: int = 7) -> tuple[int, float]:
    """Rounded down as people would, as a count and the seconds in its unit: 27 days, 50 minutes."""
    unit = next((unit for unit in (86_400, 3600, 60) if seconds >= least * unit), 1)
    return int(seconds // unit), unit


def exact_size(count: int) -> str:
    """As `parse_size` reads it."""
    names = ("GB", "GiB", "MB", "MiB", "KB", "KiB", "B")
    unit = next(name for name in names if count % _BYTES[name.lower()] == 0)
    return f"{count // _BYTES[unit.lower()]}{unit}"


def rounded(estimate: int) -> str:
    """Two significant digits: more would claim a precision that a sample does not have."""
    return f"{int(float(f'{estimate:.2g}')):,}"


def figure(count: int, *, exact: bool, mark: str = "~") -> str:
    """A count in full, or an estimate rounded and marked."""
    return f"{count:,}" if exact else mark + rounded(count)


def plural(unit: str, count: int = 2) -> str:
    return unit if count == 1 else "entries" if unit == "entry" else f"{unit}s"


def keys(count: int, unit: str = "key") -> str:
    return f"{count:,} {plural(unit, count)}"


def first_few(texts: Iterable[str], between: str = ", ", most: int = 5) -> str:
    every = list(texts)
    more = len(every) - most
    return between.join(every[:most]) + (f" and {more:,} more" if more > 0 else "")


def size(count: float) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {unit}"
    return f"{count:.0f} B"


def round_ttl(seconds: float) -> str:
    """The shortest round TTL, such as 15m or 7d, that is at least this long."""
    fitting = (ttl for ttl in _ROUND_TTLS if parse_duration("", ttl) >= seconds)
    return next(fitting, f"{math.ceil(seconds / 86_400)}d")
