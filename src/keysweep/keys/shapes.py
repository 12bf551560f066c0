"""Names with their ids folded away, such as `user:<int>:cart`. Ids can be secrets; shapes not."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from keysweep.keys.quoting import show

Shape = tuple[bytes, ...]  # one entry for each segment between colons

MAX_SEGMENTS = 12
_MAX_SEGMENT_BYTES = 256
# More different words than this in one place are values, like user names, and not structure.
_MAX_SIBLINGS = 12
_MANY_SIBLINGS = 100
_FEW_KEYS = 4
_ID = b"<id>"

_KINDS = re.compile(
    rb"(?<![0-9a-zA-Z])(?:"
    rb"(?P<uuid>[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})"
    rb"|(?P<email>[\w.+-]+@[\w.-]+)"
    rb"|(?P<ip>\d{1,3}(?:\.\d{1,3}){3})"
    rb"|(?P<date>\d{4}-\d\d-\d\d)"
    rb"|(?P<hex>[0-9a-fA-F]{20,}|(?=[0-9]*[a-fA-F])(?=[a-fA-F]*[0-9])[0-9a-fA-F]{6,})"
    rb"|(?P<int>\d+)"
    rb"|(?P<other>[0-9a-zA-Z]+)"
    rb")(?![0-9a-zA-Z])"
)
_WORD = re.compile(
    rb"(?:[a-z]{1,16}|[A-Z]{1,12}|[a-zA-Z][a-z]+(?:[A-Z][a-z]{2,}){0,4})\d{0,2}"
    rb"|[a-z]\d{1,2}[a-z]|2fa|[a-z]{4,8}\d[a-z]{4,8}"  # i18n, k8s, oauth2client
)
_JAVA_HEADER = re.compile(rb"(\xac\xed\x00\x05t)..", re.DOTALL)
_UNPRONOUNCEABLE = re.compile(rb"[^aeiouy\d]{6}", re.IGNORECASE)
_PLACEHOLDER = re.compile(rb"<(?:uuid|email|ip|date|hex|int|id)>")
# Base64 cuts a token into pieces that pass for words. Only plain ones before it are kept.
_TOKEN = re.compile(
    rb"\A((?:[^0-9a-zA-Z<]|[a-z]{3,}+(?![0-9A-Z])|<(?!id>)\w+>)*+).*?<id>.*?(?=\}|\Z)", re.DOTALL
)


@dataclass(frozen=True)
class Group:
    shape: Shape
    names: list[bytes]

    def __str__(self) -> str:
        return show(b":".join(self.shape))

    def masked(self, name: bytes) -> str:
        """A member with the right length and punctuation, but stars for its ids."""
        pairs = zip(_segments(name), self.shape, strict=True)
        return show(b":".join(_masked(segment, folded) for segment, folded in pairs))


def group_by_shape(names: Iterable[bytes], typed: Iterable[bytes] = ()) -> list[Group]:
    """The names in groups of one shape each, largest first. What the user typed is no secret."""
    groups: dict[Shape, list[bytes]] = defaultdict(list)
    known = {segment: segment for start in typed for segment in _segments(start)[:-1]}
    for name in names:
        shape = [known.get(s) or known.setdefault(s, _fold(s)) for s in _segments(name)]
        groups[tuple(shape)].append(name)
    for depth in range(max(map(len, groups), default=0)):
        groups = _merge_siblings(groups, depth)
    found = [Group(shape, members) for shape, members in groups.items()]
    return sorted(found, key=lambda group: (-len(group.names), group.shape))


def around_ids(text: bytes) -> list[bytes]:
    """The pieces of a name, or of its start, that lie between its ids."""
    return _PLACEHOLDER.split(b":".join(map(_fold, _segments(text))))


def _segments(name: bytes) -> list[bytes]:
    return name.split(b":", MAX_SEGMENTS - 1)


def _fold(segment: bytes) -> bytes:
    if len(segment) > _MAX_SEGMENT_BYTES:
        return _ID
    if header := _JAVA_HEADER.match(segment):  # its last two bytes are the name's length
        return header[1] + b"??" + _fold(segment[header.end() :])
    is_text = segment.decode("utf-8", "ignore").encode() == segment
    if len(segment) >= 8 and not is_text:
        return _ID  # raw bytes of a digest or UUID
    return _TOKEN.sub(rb"\1<id>", _KINDS.sub(_placeholder, segment))


def _placeholder(found: re.Match[bytes]) -> bytes:
    if found.lastgroup != "other":
        return f"<{found.lastgroup}>".encode()
    is_word = _WORD.fullmatch(found[0]) and not _UNPRONOUNCEABLE.search(found[0])
    return found[0] if is_word else _ID


def _merge_siblings(groups: dict[Shape, list[bytes]], depth: int) -> dict[Shape, list[bytes]]:
    siblings: dict[Shape, dict[bytes, int]] = defaultdict(lambda: defaultdict(int))
    for shape, names in groups.items():
        if len(shape) > depth:
            siblings[shape[:depth]][shape[depth]] += len(names)
    renames = {parent: _renames(counts, depth) for parent, counts in siblings.items()}
    merged: dict[Shape, list[bytes]] = defaultdict(list)
    for shape, names in groups.items():
        if len(shape) > depth and (new := renames[shape[:depth]].get(shape[depth])):
            shape = (*shape[:depth], new, *shape[depth + 1 :])
        merged[shape] += names
    return merged


def _renames(counts: dict[bytes, int], depth: int) -> dict[bytes, bytes]:
    """Which segments that stand in one place are really the same kind of id."""
    total = sum(counts.values())
    # Top-level names are namespaces, of which a shared server has dozens.
    if len(counts) > _MAX_SIBLINGS * (4 if depth == 0 else 1):
        # A value has few keys under it, or very many siblings.
        few = _FEW_KEYS if len(counts) < _MANY_SIBLINGS else total / _MAX_SIBLINGS
        rare = [segment for segment, count in counts.items() if count <= few or segment == _ID]
        if len(rare) > _MAX_SIBLINGS:
            return dict.fromkeys(rare, _ID)
    # A few random ids are all digits, or all hex digits, by chance.
    renames = {}
    for narrow, wide in ((b"<int>", b"<hex>"), (b"<hex>", _ID), (b"<int>", _ID)):
        for segment, count in counts.items():
            widened = segment.replace(narrow, wide)
            if widened != segment and counts.get(widened, 0) > 4 * count:
                renames[segment] = widened
    return renames


def _masked(segment: bytes, folded: bytes) -> bytes:
    head, *rest = _PLACEHOLDER.split(folded)
    if not rest or segment == folded:
        return segment
    hidden = segment[len(head) : len(segment) - len(rest[-1])]
    stars = re.sub(rb"[^-.@]", b"*", hidden[:40])
    return head + stars + (b"..." if len(hidden) > 40 else b"") + rest[-1]
