"""Lesson 1's advice on a key. The audit finds the same flaws, but explains them to operators."""

import re

from keysweep.analysis.naming import MAX_NAME_BYTES, flaws_in_text
from keysweep.keys.folding import PLACEHOLDER, fold, split_key
from keysweep.text import show

Advice = tuple[str, str]  # a title, then what goes wrong and what to do

FOR_FLAW: dict[str, Advice] = {
    "serialiser-header": (
        "Wrapped in extra characters",
        "A program has added quotes or other marks around the name. They are part of the key, so "
        "nobody finds it under the plain name. Send the name as plain text.",
    ),
    "json-name": (
        "Data as a name",
        "The same data in another order, or with other spacing, is another key. Put the data in "
        "the value, and name the key by a short id, as in search:42.",
    ),
    "url-name": (
        "A web address as a name",
        "Every variation of the address makes a new key, so visitors decide how many keys there "
        "are. Name the key by the page's id, as in page:42.",
    ),
    "raw-input": (
        "Text that a user typed",
        "This looks like an email address, or other text from a user. Everyone who lists the keys "
        "can read it, and a : or * in it can make the key pass for another, or upset a pattern. "
        "Use an id instead, as in reset:42.",
    ),
    "spaces": (
        "A space",
        "In a typed command a space separates one key from the next, so without quotes "
        "DEL tag:red shoes deletes two other keys: tag:red and shoes. Use a hyphen, as in "
        "tag:red-shoes.",
    ),
    "long-name": (
        f"Over {MAX_NAME_BYTES} bytes long",
        "The whole name takes memory, and is sent with every command. Replace the long part with "
        "a short id.",
    ),
}
_NO_PREFIX = (
    "No prefix",
    "Nothing says whose key this is, so another application may choose the same name and "
    "overwrite it. Start with the application and the kind of data, as in shop:cart:42. Then the "
    "pattern shop:cart:* finds all the carts.",
)
_OTHER_SEPARATOR = (
    "Not divided by colons",
    "The server does not mind, but most tools group keys by their colons, and see this one as a "
    "single segment. Put colons between the parts, as in shop:user:42.",
)
_EMPTY_SEGMENT = (
    "An empty segment",
    "This usually means that an id was missing when a program built the key: user::cart instead "
    "of user:42:cart. All users without an id then share one key. Check each part before you "
    "join them.",
)


def advice_on(key: bytes) -> list[Advice]:
    """Stricter than an audit, which has other keys to compare with and libraries to allow for."""
    advice = [FOR_FLAW[flaw.kind] for flaw in flaws_in_text(key)]
    words = [PLACEHOLDER.sub(b"", fold(segment)) for segment in split_key(key)]  # an id has no case
    if b":" not in key:
        advice.append(
            _OTHER_SEPARATOR if re.match(rb"[^-_.|/#=]+[-_.|/#=]", words[0]) else _NO_PREFIX
        )
    if capitalised := [show(word) for word in words if word != word.lower()]:
        reason = (
            f"There are capitals in {', '.join(capitalised)}. User:1, USER:1 and user:1 are three "
            "different keys, and a pattern for one misses the others. Keep to lower case."
        )
        advice.append(("Capital letters", reason))
    if b"" in key.split(b":"):
        advice.append(_EMPTY_SEGMENT)
    return advice
