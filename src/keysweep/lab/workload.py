"""Filling a throwaway server, and the KEYS and DEL approach that keysweep replaces."""

from keysweep.client.throwaway import Throwaway

VALUE_BYTES = 64
_CHUNK = 250_000

# Made inside the server: that is several times faster than sending the keys.
_FILL = """
local value, batch = string.rep('x', ARGV[4]), {}
for i = tonumber(ARGV[2]), tonumber(ARGV[3]) do
  batch[#batch + 1] = ARGV[1] .. i
  batch[#batch + 1] = value
  if #batch == 1000 or i == tonumber(ARGV[3]) then
    redis.call('MSET', unpack(batch))
    batch = {}
  end
end
"""

# Gives the keys ARGV[1] + number expiry times from ARGV[3] ms ahead, evenly over ARGV[4] ms.
_SET_EXPIRY_TIMES = """
local time, count = redis.call('TIME'), tonumber(ARGV[2])
local first = time[1] * 1000 + math.floor(time[2] / 1000) + ARGV[3]
for i = 0, count - 1 do
  redis.call('PEXPIREAT', ARGV[1] .. i, first + math.floor(ARGV[4] * i / count))
end
"""


def fill(server: Throwaway, prefix: str, count: int, *, first: int = 0) -> None:
    """The keys `prefix` + number, on a standalone server."""
    for start in range(first, first + count, _CHUNK):
        last = min(start + _CHUNK, first + count) - 1
        server.call("EVAL", _FILL, 0, prefix, start, last, VALUE_BYTES)


def set_expiry_times(
    server: Throwaway, prefix: str, count: int, first_s: float, window_s: float = 0
) -> None:
    """For the keys that `fill` made: from `first_s` ahead, spread evenly over `window_s`."""
    times_ms = round(first_s * 1000), round(window_s * 1000)
    server.call("EVAL", _SET_EXPIRY_TIMES, 0, prefix, count, *times_ms)


def keys_and_del(server: Throwaway, pattern: str) -> None:
    names = server.call("KEYS", pattern)
    for start in range(0, len(names), 5000):  # about as many as xargs passes at a time
        server.call("DEL", *names[start : start + 5000])
