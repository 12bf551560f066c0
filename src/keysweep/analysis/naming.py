"""What can be wrong with a key's name. The names that common libraries write all pass."""

import re
from dataclasses import dataclass

from keysweep.keys.folding import PLACEHOLDER, URL_START

MAX_NAME_BYTES = 256


@dataclass(frozen=True, eq=False)
class Flaw:
    kind: str
    title: str
    reason: str
    regex: bytes = b""  # matches the keys with this flaw; empty if it depends on other keys
    signs: bytes = b""  # if given, the regex matches only keys that have one of these bytes


# The most serious first: a key name that is JSON also has spaces, but is reported as JSON.
TEXT_FLAWS = (
    Flaw(
        "serialiser-header",
        "A serialiser wrote the name",
        "The client passed the name through its serialiser for values, so no pattern that you "
        "type matches it, and other clients cannot find the key. Give the client a plain string "
        "serialiser for keys (in Spring, StringRedisSerializer).",
        rb"\xac\xed\x00\x05|^(?:\x80[\x02-\x05]|\x04\x08I?\x22|s:\d+:\x22|b\x27.*\x27$|\x22.*\x22$)",
        b"\xac\x80\x04\"'",
    ),
    Flaw(
        "json-name",
        "JSON as a name",
        "The same data in another order or spacing is another key, and braces act as hash tags in "
        "a cluster. Name the key by a hash of the canonical form.",
        rb"[{\[]\s*[\x22\x27]",
        b"\"'",
    ),
    Flaw(
        "url-name",
        "A URL as a name",
        "Every query string makes a new key, so visitors decide how many there are, and tokens "
        "in URLs end up in logs. Name the key by a hash of the normalised URL.",
        URL_START + rb"|/[\w.-]*\?\w+=",
        b"/",
    ),
    Flaw(
        "raw-input",
        "Raw user input in a name",
        "Email addresses, markup, wildcards or control characters went into the name unescaped. "
        "They can forge a segment or match a pattern, and personal data shows in every listing. "
        "Use an id or a hash. keysweep.app escapes all but the personal data.",
        # Not in a class name (App\Models\User, Page<User>, List`1), nor as Celery names its
        # workers (celery@host) and marks its priority queues (\x06\x16).
        rb"\w(?<!celery)@[\w-]+\.|\\(?![A-Za-z])|`(?!\d)|<(?<!\w<)|<(?![A-Z])|^[^<]*>"
        rb"|[*?\x22\x27;\x00-\x05\x07-\x15\x17-\x1f\x7f]",
        b"@<>*?\"'`;\\\x7f" + bytes(range(32)),
    ),
    Flaw(
        "spaces",
        "Spaces in a name",
        "Shell pipelines and inline commands split the name, and then act on other keys.",
        rb"\s",
        b" \t\n\r\f\v",
    ),
    Flaw(
        "long-name",
        f"A name of over {MAX_NAME_BYTES} bytes",
        "It is stored, sent and compared in full for every key and command. Hash the long part.",
        rb"(?s:^.{%d})" % (MAX_NAME_BYTES + 1),
    ),
)
NO_NAMESPACE = Flaw(
    "no-namespace",
    "No namespace",
    "The key has no prefix, so it can collide with another application's, and no pattern or "
    "ACL can select just its kind. Start each key with its owner, as in shop:user:42.",
)
MIXED_CASE = Flaw(
    "mixed-case",
    "Mixed case",
    "Names and patterns are case-sensitive, so User:1 and user:1 are different keys, and a "
    "pattern for one misses the other. Keep to lower case.",
)

_SEARCHES = [(flaw, frozenset(flaw.signs), re.compile(flaw.regex).search) for flaw in TEXT_FLAWS]
_HARMLESS = bytes(b for b in range(128) if re.match(rb"[\w:.{}|=#+,%-]", bytes([b])))
# Celery, Sidekiq and Resque use these keys without a prefix.
_WELL_KNOWN = re.compile(rb"celery|unacked|queues|workers|schedule|retry|dead|processes")


def may_be_flawed(keys: list[bytes]) -> bool:
    """A quick test that saves most batches the regexes."""
    is_odd = bool(b"".join(keys).translate(None, _HARMLESS))
    return is_odd or max(map(len, keys), default=0) > MAX_NAME_BYTES


def flaws_in_text(name: bytes) -> list[Flaw]:
    odd = set(name.translate(None, _HARMLESS))
    if not odd and len(name) <= MAX_NAME_BYTES:
        return []
    # A search that finds nothing takes 15 ms for each megabyte, so each needs a reason.
    return [
        flaw for flaw, signs, search in _SEARCHES if (odd & signs or not signs) and search(name)
    ]


def lacks_namespace(segments: tuple[bytes, ...]) -> bool:
    """For a shape's segments. `celery-task-meta-<uuid>` has one, with another separator."""
    if len(segments) > 1 or segments[0] in (b"<url>", b"<json>") or _WELL_KNOWN.match(segments[0]):
        return False
    return not re.search(rb"[a-zA-Z][-_.|/#=:]", PLACEHOLDER.split(segments[0])[0])


def has_mixed_case(namespace: bytes) -> bool:
    first_word = re.match(rb"[a-zA-Z]*", namespace)
    return bool(first_word and re.search(rb"[a-z][A-Z]|[A-Z][a-z]", first_word[0]))
