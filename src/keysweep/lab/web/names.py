"""Lesson 1: what a key is made of, and which keys a pattern matches."""

from keysweep.errors import RefusedError
from keysweep.keys.shapes import shape_of
from keysweep.lab.web.advice import advice_on
from keysweep.lab.web.lesson import Lesson, State, scan_pages, text
from keysweep.text import show

_MAX_STARS = 6  # the matcher of older servers takes time exponential in their number
_SAMPLE = (
    "session:9f3a1c",
    "session:b27e40",
    "session:admin:77d0e2",
    "sessions:count",
    "session_secret",
    "user:7:cart",
    "user:7:session",
    "user:42:cart",
    "user:42:profile",
    "cache:v1:home",
    "cache:v2:home",
    "cache:v2:search",
)


class Names(Lesson):
    actions = {"inspect": {"name": text(2000)}, "match": {"pattern": text(100)}}

    def prepare(self) -> None:
        self._write_missing()

    def _write_missing(self) -> int:
        with self.server.talking() as ask:
            return sum(ask("SETNX", name, "x") for name in _SAMPLE)

    def state(self) -> State:
        return {"sample": _SAMPLE}

    def inspect(self, name: str) -> State:
        key = name.encode(errors="replace")
        return {
            "segments": [show(segment) for segment in key.split(b":")],
            "bytes": len(key),
            "shape": shape_of(key),
            "flaws": [{"title": title, "reason": reason} for title, reason in advice_on(key)],
        }

    def match(self, pattern: str) -> State:
        if pattern.count("*") > _MAX_STARS:
            raise RefusedError(f"a pattern may hold {_MAX_STARS} stars at most here; remove some")
        restored = self._write_missing()
        with self.server.talking() as ask:
            pages = scan_pages(ask, "MATCH", pattern.encode(errors="replace"))
            found = {show(name) for page in pages for name in page}
        matched = sorted(found.intersection(_SAMPLE))
        return {"matched": matched, "added": len(found) - len(matched), "restored": restored}
