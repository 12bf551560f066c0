"""Splitting one key into segments, and "folding" each: replacing its ids by placeholders."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise, repeat
from string import ascii_letters, ascii_lowercase, digits

from keysweep.keys.letter_counts import PAIRS, TRIPLES

_LETTERS = ascii_lowercase.encode()
_BY_CHANCE = ord("3")
_PAIR_SCORES = {
    (first, second): digit - _BY_CHANCE
    for first, row in zip(_LETTERS, PAIRS.split(), strict=True)
    for second, digit in zip(_LETTERS, row, strict=True)
}
_COMMON_TRIPLE_SCORE, _RARE_TRIPLE_SCORE = 3, -1
_TRIPLE_SCORES = {
    (group[0], group[1], last): _COMMON_TRIPLE_SCORE
    for group in TRIPLES.split()
    for last in group[3:]
}
_LEAST_LETTERS = 8  # fewer cannot be told from an abbreviation
# Common in keys, and spelt like no word.
_PRODUCTS = re.compile(rb"kafka|sidekiq|graphql|rabbitmq|bullmq|mysql|pubsub|webhook|jwt", re.I)
_PART = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+")

MAX_SEGMENTS = 12  # the last one holds the rest of the key
ID, INT, HEX, IP, IP6 = b"<id>", b"<int>", b"<hex>", b"<ip>", b"<ip6>"
HEX_DIGITS = b"0123456789abcdefABCDEF"
_SHORTEST_HEX = 6
_MAX_SEGMENT_BYTES = 256

URL_START = rb"(?:https?|wss?|ftp|s3|gs)://"  # any word before `://` would take base64 tokens too
_GROUP = rb"[0-9a-fA-F]{1,4}"
# What each placeholder stands for, and one such value. Where two fit, the earlier one is right.
KINDS = {
    b"<url>": (URL_START + b".*", b"http://a"),
    b"<json>": (rb"(?:[{\[]\s*[\x22\x27]|\[\{).*", b'{"a"}'),
    IP6: (
        rb"(?:(?:%s:){7}%s|(?:[23][0-9a-f]{3}:%s|fe80|f[cd][0-9a-f]{2})(?::%s){0,5}::"
        rb"(?:%s(?::%s){0,5})?|::1|::ffff:[0-9.]{7,15})" % ((_GROUP,) * 6),
        b"2001:db8::1",
    ),
    b"<mac>": (rb"(?![0-9:]{17})(?:[0-9a-fA-F]{2}:){5}[0-9a-fA-F]{2}", b"0a:1b:2c:3d:4e:5f"),
    b"<uuid>": (
        rb"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
        b"12345678-1234-1234-1234-123456789012",
    ),
    b"<email>": (rb"[\w.+-]+(?:@|%40)[\w.-]+", b"a@b.c"),
    IP: (rb"\d{1,3}(?:\.\d{1,3}){3}", b"1.2.3.4"),
    b"<date>": (rb"\d{4}-\d\d-\d\d", b"2030-01-31"),
    INT: (rb"\d+", b"1234567"),
    HEX: (rb"[0-9a-fA-F]{%d,}" % _SHORTEST_HEX, b"a1b2c3d"),
    ID: (rb".*", b"Zq9Xw"),
}
SPANNING = tuple(KINDS)[:4]  # these can contain the separator, and always fill their segment
PLACEHOLDER = re.compile(b"|".join(KINDS))


@lru_cache(maxsize=4096)
def looks_random(text: bytes) -> bool:
    if len(text) < _LEAST_LETTERS:
        return False
    parts = [part.lower() for part in _PART.findall(_PRODUCTS.sub(b" ", text))]
    letters = sum(map(len, parts))
    if letters < _LEAST_LETTERS:
        return False
    # Short text gets the benefit of the doubt: abbreviations score low, and secrets are longer.
    # About 1 in 300 random texts of 16 letters passes for words, and 1 in 1,000 of 20.
    # Each further part has fewer pairs and triples to score with.
    scored = letters - (len(parts) - 1) * 3 // 2
    return sum(map(_score, parts)) < min(3 * scored - 40, 1.5 * scored - 16)


def _score(word: bytes) -> int:
    pairs = sum(map(_PAIR_SCORES.__getitem__, pairwise(word)))
    triples = zip(word, word[1:], word[2:], strict=False)
    return pairs + sum(map(_TRIPLE_SCORES.get, triples, repeat(_RARE_TRIPLE_SCORE)))


def _any_kind(kinds: tuple[bytes, ...]) -> bytes:
    return b"|".join(b"(?P%s%s)" % (kind, KINDS[kind][0]) for kind in kinds)


_BY_GROUP: dict[str | None, bytes] = {kind[1:-1].decode(): kind for kind in KINDS}
_WHOLE = re.compile(_any_kind(tuple(KINDS)[:-1]), re.DOTALL)
_INSIDE, _INSIDE_WORDS = (
    re.compile(rb"(?<![0-9a-zA-Z])(?:%s|(?P<other>[0-9a-zA-Z]+))(?![0-9a-zA-Z])" % _any_kind(kinds))
    for kinds in (tuple(KINDS)[len(SPANNING) : -1], (b"<uuid>", b"<date>", INT, HEX))
)
_WORD_BYTES = (ascii_letters + digits + "-_").encode()
_UUID, _ANY_UUID = re.compile(rb"(?<![0-9a-zA-Z])" + KINDS[b"<uuid>"][0]), KINDS[b"<uuid>"][1]
_MAY_SPAN = re.compile(rb"://|::|[{\[]\s*[\x22\x27{]|:(?:%s:){4}" % _GROUP)
_ALL_BUT_COLONS = bytes(range(256)).translate(None, b": ")
_WORD = re.compile(
    rb"(?:[a-z]{1,16}|[A-Z]{1,12}|[a-zA-Z][a-z]+(?:[A-Z][a-z]{2,}){0,4})\d{0,2}"
    rb"|[a-z]\d{1,2}[a-z]|2fa|[a-z]{4,8}\d[a-z]{4,8}"  # i18n, k8s, oauth2client
    rb"|v\d{1,19}"  # a generation
)
# A code that is written in groups, such as `wdjb-mjht-qzpk`. One group alone is too short to judge.
_GROUPS = re.compile(
    rb"(?<![0-9a-zA-Z])(?:%s)(?![0-9a-zA-Z])"
    % b"|".join(rb"[a-zA-Z]{%d}(?:[-_ ][a-zA-Z]{%d}){2,}" % (size, size) for size in range(4, 9))
)
_SHORTEST_GROUPS = len("wdjb-mjht-qzpk")
_JAVA_HEADER = re.compile(rb"(\xac\xed\x00\x05t)..", re.DOTALL)
JAVA_FOLDED = b"\xac\xed\x00\x05t??"  # the last two bytes were the key's length
_UNPRONOUNCEABLE = re.compile(rb"[^aeiouy\d]{6}", re.IGNORECASE)
# Base64 cuts a token into pieces that pass for words. Only plain ones before it are kept.
_TOKEN = re.compile(
    rb"\A((?:[^0-9a-zA-Z<]|[a-z]{3,}+(?![0-9A-Z])|<(?!id>)\w+>)*+).*?<id>.*?(?=\}|\Z)", re.DOTALL
)
_HEAD = re.compile(rb"([a-zA-Z]{1,16})[-_.|/#=]")
_TAIL = re.compile(rb"[-_.|/#=][a-z]{3,16}\Z")


def split_key(key: bytes, separator: bytes = b":") -> list[bytes]:
    """At each separator, except inside a URL, JSON, or an IPv6 or MAC address."""
    if not _MAY_SPAN.search(key):
        return key.split(separator, MAX_SEGMENTS - 1)
    segments: list[bytes] = []
    next_segment, at = _segment_pattern(separator).match, 0
    while at <= len(key):
        found = next_segment(key, at) if len(segments) < MAX_SEGMENTS - 1 else None
        segments.append(found[0] if found else key[at:])
        at += len(segments[-1]) + len(separator)
    return segments


def split_keys(keys: list[bytes], separator: bytes) -> Iterable[list[bytes]]:
    """The same for a batch of keys. It is faster when none holds a URL, JSON or an address."""
    joined = b" ".join(keys)
    colons = joined.translate(None, _ALL_BUT_COLONS)  # and the spaces between the keys
    has_sign = b":::::" in colons or any(sign in joined for sign in (b"::", b"://", b"{", b"["))
    if has_sign and _MAY_SPAN.search(joined):
        return (split_key(key, separator) for key in keys)
    return map(bytes.split, keys, repeat(separator), repeat(MAX_SEGMENTS - 1))


@lru_cache
def _segment_pattern(separator: bytes) -> re.Pattern[bytes]:
    spanning = b"|".join(KINDS[kind][0] for kind in SPANNING)
    return re.compile(rb"(?:%s|.*?)(?=%s|\Z)" % (spanning, re.escape(separator)), re.DOTALL)


def fold(segment: bytes) -> bytes:
    """The segment with a placeholder for each id in it."""
    if segment.isalnum():  # the usual segment needs few of the regexes
        if segment.isdigit():
            return INT
        if len(segment) >= _SHORTEST_HEX and not segment.lstrip(HEX_DIGITS):
            return HEX
        is_word = len(segment) <= _MAX_SEGMENT_BYTES and _WORD.fullmatch(segment)
        return _word_or_id(segment) if is_word else ID
    at = len(segment) - len(_ANY_UUID)
    if 0 <= at <= _MAX_SEGMENT_BYTES and _UUID.fullmatch(segment, at):
        return _fold_before_uuid(segment[:at])
    return _fold_pieces(segment)


@lru_cache(maxsize=256)
def _fold_before_uuid(head: bytes) -> bytes:
    """Any UUID folds alike, and few texts stand before one."""
    return _fold_pieces(head + _ANY_UUID)


def _fold_pieces(segment: bytes) -> bytes:
    is_words = not segment.translate(None, _WORD_BYTES)  # then most of the kinds cannot occur
    if not is_words and (whole := _WHOLE.fullmatch(segment)):
        return _placeholder(whole)
    if len(segment) > _MAX_SEGMENT_BYTES or (not is_words and PLACEHOLDER.search(segment)):
        return ID
    if not is_words and (header := _JAVA_HEADER.match(segment)):
        rest = fold(segment[header.end() :])
        return JAVA_FOLDED + (ID if rest in SPANNING else rest)
    if (
        len(segment) >= 8
        and not segment.isascii()
        and segment.decode("utf-8", "ignore").encode() != segment
    ):
        return ID  # raw bytes of a digest or UUID
    return _with_whole_tokens((_INSIDE_WORDS if is_words else _INSIDE).sub(_placeholder, segment))


@lru_cache(maxsize=1024)
def _with_whole_tokens(folded: bytes) -> bytes:
    if len(folded) >= _SHORTEST_GROUPS:
        folded = _GROUPS.sub(lambda found: ID if looks_random(found[0]) else found[0], folded)
    token = ID in folded and _TOKEN.match(folded)
    return token[1] + ID + folded[token.end() :] if token else folded


def numbered(segment: bytes) -> bytes | None:
    """`u<int>` for `u42`. Not for hex digits, which fold to `<hex>` once they are longer."""
    stem = segment.rstrip(b"0123456789")
    is_numbered = len(segment) > len(stem) <= 16 and stem.isalpha() and stem.lstrip(HEX_DIGITS)
    return stem + INT if is_numbered else None


def with_affixes(segment: bytes, folded: bytes) -> bytes:
    """For a fold that ends in `<id>`: a guess at the words around the id, as in `b-<id>-notify`.

    They may as well be part of a secret, so they can be shown only if many ids have them.
    """
    if segment.isalnum():
        return (segment[-1:].isdigit() and numbered(segment)) or folded
    if folded == ID and (head := _HEAD.match(segment)) and _word_or_id(head[1]) != ID:
        folded = head[0] + ID
    tail = _TAIL.search(segment, max(len(segment) - 17, len(folded) - len(ID)))
    return folded + tail[0] if tail else folded


def _placeholder(found: re.Match[bytes]) -> bytes:
    return _BY_GROUP.get(found.lastgroup) or _word_or_id(found[0])


@lru_cache(maxsize=4096)
def _word_or_id(text: bytes) -> bytes:
    is_word = _WORD.fullmatch(text) and not _UNPRONOUNCEABLE.search(text)
    return text if is_word and not looks_random(text) else ID


def example_of(folded: bytes) -> bytes:
    """An example of a segment that folds to this."""
    return PLACEHOLDER.sub(lambda found: KINDS[found[0]][1], folded)


@lru_cache(maxsize=4096)
def specificity(folded: bytes) -> tuple[int, ...]:
    """A sort key: of two folded segments that fit a value, the more specific sorts first."""
    kinds = [list(KINDS).index(kind) for kind in PLACEHOLDER.findall(folded)]
    if not kinds or (folded in KINDS and folded not in (HEX, ID)):
        return (0, *kinds)
    texts = PLACEHOLDER.split(folded)  # a token starts like a word more often than it ends so
    return (1, max(kinds), -len(texts[-1]), -len(b"".join(texts)), sum(kinds))


def literal_regex(text: bytes) -> bytes:
    """Printable, and with no more backslashes than it needs: people read it in commands."""
    escaped = re.sub(rb"[\\.^$*+?{}\[\]|()]", rb"\\\g<0>", text)
    return re.sub(rb"[^ -&(-~]", lambda found: b"\\x%02x" % found[0][0], escaped)


def segment_regex(folded: bytes, any_id: bytes = b".*") -> bytes:
    """For use with DOTALL."""
    if folded.startswith(JAVA_FOLDED):
        header = literal_regex(JAVA_FOLDED[:-2]) + b".."
        return header + segment_regex(folded.removeprefix(JAVA_FOLDED), any_id)
    kinds = [any_id if kind == ID else KINDS[kind][0] for kind in PLACEHOLDER.findall(folded)]
    pieces = zip(PLACEHOLDER.split(folded), [*kinds, b""], strict=True)
    return b"".join(literal_regex(text) + kind for text, kind in pieces)


@lru_cache(maxsize=4096)
def _compiled(folded: bytes) -> re.Pattern[bytes]:
    return re.compile(segment_regex(folded), re.DOTALL)


def may_fit_word(folded: bytes) -> bool:
    """Whether a segment of letters alone could fit this one, which is not a lone placeholder."""
    return PLACEHOLDER.sub(b"a", folded).isalpha()


def ends_of(folded: bytes) -> tuple[bytes, bytes]:
    """The literal text before its first placeholder, and after its last."""
    texts = PLACEHOLDER.split(folded.replace(JAVA_FOLDED, JAVA_FOLDED[:-2] + ID))
    return texts[0], texts[-1]


def may_overlap(one: bytes, other: bytes) -> bool:
    """Whether some text can start and end as both do."""
    (head, tail), (its_head, its_tail) = ends_of(one), ends_of(other)
    starts_alike = head.startswith(its_head) or its_head.startswith(head)
    return starts_alike and (tail.endswith(its_tail) or its_tail.endswith(tail))


def fits(folded: bytes, segment: bytes) -> bool:
    return bool(_compiled(folded).fullmatch(segment))
