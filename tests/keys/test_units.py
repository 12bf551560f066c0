import pytest

from keysweep import RefusedError
from keysweep.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0", 0),
        ("500us", 0.0005),
        ("2ms", 0.002),
        (".5s", 0.5),
        ("1h30m", 5400),
        ("1 hour 30 mins", 5400),
        ("7 days", 604_800),
        ("2w", 1_209_600),
        ("-90s", -90),
    ],
)
def test_durations(text, seconds):
    assert parse_duration("--ttl", text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-", "1", "1h30", "s", "1H", "1.2.3s", "1e3s", "9" * 400 + "d"]
)
def test_bad_durations_are_refused(text):
    with pytest.raises(RefusedError, match="is not a duration"):
        parse_duration("--ttl", text)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("42", 42),
        ("5 bytes", 5),
        ("500KB", 500_000),
        ("1.5m", 1_500_000),
        ("1GiB", 1 << 30),
        ("2 kibibytes", 2048),
    ],
)
def test_sizes(text, size):
    assert parse_size("--larger-than", text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1MB", "1,000", "1e3", "1x", "9" * 400 + ".0MB"])
def test_bad_sizes_are_refused(text):
    with pytest.raises(RefusedError, match="is not a size"):
        parse_size("--larger-than", text)
