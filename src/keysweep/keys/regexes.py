"""Python regexes that cannot hang.

`re` cannot be interrupted, and stops every other thread while it backtracks. The `regex` package
has a time limit but a wider syntax, so a pattern is rewritten to mean there what it means in `re`.
"""

import re
from collections.abc import Callable, Iterable

from keysweep.errors import FailedError, RefusedError
from keysweep.spec import options as opt

_USUAL_S = 0.00025  # for one key; an ordinary regex takes about a microsecond
_EXTRA_S = 1.0  # for all the keys of one batch that need longer
_MAX_COPIES = 100_000  # `regex` compiles a{n} to n copies of a, at about 300 bytes each

_TOKEN = re.compile(
    rb"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<comment>\(\?\#(?:\\.|[^)\\])*\))"
    rb"|\(\?(?P<on>[a-zA-Z]*)(?:-(?P<off>[a-z]+))?:|\{(?!\})(?P<least>\d*)(?:,\d*)?\}|.",
    re.DOTALL,
)
_REST_OF_LINE = re.compile(rb"(?:\\.|[^\n\\])*", re.DOTALL)
_BRACKET_IN_CLASS = re.compile(rb"(\\.)|(?!\A)\[", re.DOTALL)
_SPACE_ONLY_IN_REGEX = b"\x1c\x1d\x1e\x1f\x85\xa0"  # which (?x) would drop

_FLAG_LETTERS = {re.I: b"i", re.L: b"L", re.M: b"m", re.S: b"s", re.X: b"x"}
_LEADING_FLAGS = re.compile(rb"\A(?:\(\?[a-zA-Z]+\))+")
# As bytes, only the last byte of such a character would be repeated, or one byte be in the class.
_SPLITS_A_CHARACTER = re.compile(r"[^\0-\x7f][*+?{]|(?<!\\)\[(?:\\.|[^\]\\])*?[^\0-\x7f]")

Compiled = re.Pattern[str] | re.Pattern[bytes]


def with_inline_flags(compiled: Compiled, encode: Callable[[str | bytes], bytes]) -> bytes:
    """The text of a compiled regex, such as `(?i)^user:`."""
    text = compiled.pattern
    is_beyond_ascii = isinstance(text, str) and not text.isascii()
    if is_beyond_ascii and (compiled.flags & re.I or _SPLITS_A_CHARACTER.search(str(text))):
        raise RefusedError(
            f"keys are matched as bytes, so {opt.REGEX} cannot ignore the case of a character "
            "beyond ASCII, repeat one, or have one in [...]; spell out the choices in a group, "
            "(?:a|b), or test the decoded key with `where`"
        )
    letters = b"".join(letter for flag, letter in _FLAG_LETTERS.items() if compiled.flags & flag)
    bare = _LEADING_FLAGS.sub(b"", encode(text))  # `flags` has those too
    return b"(?%b)%b" % (letters, bare) if letters and bare else bare


class TimedRegex:
    """`pattern` must be one that `re` accepts. `what` and `advice` go into the error."""

    def __init__(self, pattern: bytes, what: str, advice: str) -> None:
        import regex  # 10 ms, which a run without a regex or a policy need not pay

        self._what, self._advice = what, advice
        self._search = regex.compile(_rewritten(pattern, what), regex.VERSION0).search

    def pick(self, keys: Iterable[bytes]) -> list[bytes]:
        """The keys in which the pattern is found. Raises FailedError if that takes too long."""
        search, extra_s = self._search, _EXTRA_S
        picked = []
        for key in keys:
            limit_s = _USUAL_S
            while True:
                try:
                    # It keeps the GIL, since the limit counts the CPU time of all threads.
                    if search(key, None, None, False, False, limit_s):
                        picked.append(key)
                    break
                except (TimeoutError, MemoryError):
                    extra_s -= limit_s
                    limit_s *= 2
                    if limit_s > extra_s:
                        raise FailedError(
                            f"{self._what} takes too long on a key of {len(key):,} bytes, because "
                            f"it can match the same text in too many ways; {self._advice}"
                        ) from None
        return picked


def _rewritten(pattern: bytes, what: str) -> bytes:
    """To `regex`, a hash tag like {id} asks for a fuzzy match, and [a[:digit:]] holds a class."""
    tokens = []
    is_verbose = [bool(re.compile(pattern).flags & re.VERBOSE)]  # for each open group
    sizes = [[0]]  # of the items in each open group, with their repeats written out
    at = 0
    while found := _TOKEN.match(pattern, at):
        token, at = found[0], found.end()
        if is_verbose[-1] and token == b"#":
            comment = _REST_OF_LINE.match(pattern, at)
            at = comment.end() if comment else at
            continue
        if found["comment"] or (is_verbose[-1] and token.isspace()):
            token = b"(?#)"  # keeps its neighbours apart, as in \1 0
        elif token.startswith(b"("):
            was_on = is_verbose[-1] and b"x" not in (found["off"] or b"")
            is_verbose.append(was_on or b"x" in (found["on"] or b""))
            sizes.append([0])
        elif token == b")":
            is_verbose.pop()
            size = sum(sizes.pop())
            sizes[-1].append(size)
        elif found["least"] is not None:
            sizes[-1][-1] *= max(1, int(found["least"] or 0))
        else:
            sizes[-1].append(1)
            token = _literal(token)
        tokens.append(token)
    if sum(sizes[0]) > _MAX_COPIES + len(pattern):
        raise RefusedError(f"{what} asks for over {_MAX_COPIES:,} repeats; use smaller counts")
    return b"".join(tokens)


def _literal(token: bytes) -> bytes:
    if token.startswith(b"["):
        return _BRACKET_IN_CLASS.sub(lambda found: found[1] or b"\\[", token)
    return b"\\x%02x" % token[0] if token == b"{" or token in _SPACE_ONLY_IN_REGEX else token
