"""Filling a throwaway server, and the KEYS and DEL approach that keysweep replaces."""

from keysweep.lab.throwaway import Throwaway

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


def fill(server: Throwaway, prefix: str, count: int, *, first: int = 0) -> None:
    """The keys `prefix` + number, on a standalone server."""
    for start in range(first, first + count, _CHUNK):
        last = min(start + _CHUNK, first + count) - 1
        server.call("EVAL", _FILL, 0, prefix, start, last, VALUE_BYTES)


def keys_and_del(server: Throwaway, pattern: str) -> None:
    names = server.call("KEYS", pattern)
    for start in range(0, len(names), 5000):  # about as many as xargs passes at a time
        server.call("DEL", *names[start : start + 5000])
