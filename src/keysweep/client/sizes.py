"""The one way to measure a key. Scripts have it as `size_of`, in lua/conditions.lua."""

from keysweep.client.link import Command

# By default the server scales up a collection's first five elements, and so misjudges all keys of
# one shape alike. This is exact for small collections, and takes microseconds for large ones.
_SAMPLES = b"256"


def size_command(key: bytes) -> Command:
    return (b"MEMORY", b"USAGE", key, b"SAMPLES", _SAMPLES)
