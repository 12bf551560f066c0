"""Durations, sizes and counts, as people type and read them."""

import math
import re
from datetime import datetime

import durationpy
import humanfriendly

from keysweep.errors import RefusedError
from keysweep.keys.quoting import show, to_bytes

_ROUND_TTLS = "1m 5m 10m 15m 30m 1h 2h 6h 12h 1d 2d 7d 14d 30d 90d 365d".split()  # noqa: SIM905


def parse_duration(option: str, text: str) -> float:
    """In seconds. A bare number is refused: `1` could mean a second or a millisecond."""
    try:
        short = re.sub(r" |(?<=m)in(ute)?s?|(?<=s)ec(ond)?s?|(?<=h)(ou)?rs?|(?<=d)ays?", "", text)
        return float(durationpy.from_str(short).total_seconds())
    except (ValueError, OverflowError):
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a duration; "
            "write one like 500us, 2ms, 90s, 1h30m or 7d"
        ) from None


def parse_size(option: str, text: str) -> int:
    try:
        return humanfriendly.parse_size(text)
    except (humanfriendly.InvalidSize, OverflowError):
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a size; write one like 500KB, 10MB or 1GiB"
        ) from None


def parse_moment(option: str, text: str) -> datetime | float:
    """Unix time, or ISO 8601. Eight digits could be either, and are in the past as the former."""
    try:
        return float(text) if re.fullmatch(r"-?[0-9.]+", text) else datetime.fromisoformat(text)
    except ValueError:
        raise RefusedError(
            f"{option} {show(to_bytes(text))} is not a time; "
            "write one like 2030-01-31T23:00:00Z, or Unix time in seconds"
        ) from None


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


def rounded(estimate: int) -> str:
    """Two significant digits: more would claim a precision that a sample does not have."""
    return f"{int(float(f'{estimate:.2g}')):,}"


def keys(count: int, unit: str = "key") -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {unit}"
    return f"{count:.0f} B"


def round_ttl(seconds: float) -> str:
    """The shortest TTL that a person would have chosen, of at least that length."""
    fitting = (ttl for ttl in _ROUND_TTLS if parse_duration("", ttl) >= seconds)
    return next(fitting, f"{math.ceil(seconds / 86_400)}d")
