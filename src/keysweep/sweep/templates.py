"""A hint for rows that are not keys: the templates that would make keys of them.

`7` is an id if `queue:7` is the key. This is a guess, so it only ever adds words to a message.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from keysweep.engine.control import Control
from keysweep.engine.job import Job
from keysweep.errors import FailedError
from keysweep.keys.key_template import WHOLE_KEYS, KeyTemplate
from keysweep.keys.selection import Selection
from keysweep.preview.sampling import facts_of, first_keys, random_keys
from keysweep.sources.keyspace import Keyspace
from keysweep.sources.lists import IndexedKeys, Listed

_TRIED_IDS = 40
_TRIED_BYTES = 64 << 10
_TRIED_TEMPLATES = 80
_NEARBY_TEMPLATES = 15
_NEARBY_S = 1.0
_MANY = 0.2
_MOST_SUGGESTED = 3
_WORD = re.compile(rb"[a-z]{2,}")
_SAMPLE_KEYS = 2000
_LONGEST_KEY = 1000
_MOST_SEGMENTS = 12
LONGEST_S = 30.0  # the samples are small, so only a server that throttles keysweep reaches this
# An id can be a whole segment, such as a UUID, or a part of one, as in `job_7`.
_SEGMENTS = (re.compile(rb"[^:/|{}]+"), re.compile(rb"[^:/|{}_.#-]+"))


def template_hint(job: Job, control: Control, source: Listed, option: object = None) -> str:
    """A sentence with a space before it, or nothing. `option` is the one that takes a template."""
    sample, index = source.spool.sample(_TRIED_IDS, _TRIED_BYTES), b""
    if isinstance(source, IndexedKeys):
        sample, index = source.templates.ids_of(sample), source.members.key
    try:
        fitting = _fitting(job, control, sample, index, source.grouped.template)
    except FailedError:
        return ""  # the user may not see those keys
    if not fitting:
        return ""
    if not option:
        return f" Keys such as {fitting[0].shown('<row>')} exist, so the rows may be ids."
    first, *others = (template.as_argument for template in fitting)
    also = f" (the members also fit {' and '.join(others)})" if others else ""
    return (
        f" Keys such as {fitting[0].shown('<member>')} exist, "
        f"so you may mean {option} {first}{also}."
    )


def _fitting(
    job: Job, control: Control, sample: list[bytes], index: bytes, given: KeyTemplate
) -> list[KeyTemplate]:
    """Those that beat the given one. Numbers are the ids of many things, so several can."""
    try:
        on_server = list(random_keys(job, control, _SAMPLE_KEYS, LONGEST_S).weights)
    except FailedError:
        on_server = []  # the user may not SCAN
    common = [template for template, _ in Counter(_templates(on_server)).most_common()]
    beside_index = [KeyTemplate(before) for before, _ in _templates([index + b":0"])]
    # A queue's few keys may be too rare for that sample. RQ and others name them like this.
    guesses = [KeyTemplate(before + b"job:") for before, _ in beside_index]
    nearby = Counter(_templates(_in_namespace(job, control, index))).most_common(_NEARBY_TEMPLATES)
    likely = [*beside_index, *guesses, *(template for template, _ in nearby), *common]
    templates = [given, WHOLE_KEYS, *islice(dict.fromkeys(likely), _TRIED_TEMPLATES)]
    keys = list({id.join(template) for template in templates for id in sample})
    facts = facts_of(job, control, keys, frozenset(), LONGEST_S)
    hits = {t: sum(bool(facts.get(id.join(t))) for id in sample) for t in templates}
    fitting = [t for t in hits if hits[t] > max(hits[given], _MANY * len(sample))]
    fitting.sort(key=lambda template: (-_shared_words(template, index), -hits[template]))
    return fitting[:_MOST_SUGGESTED]


def _in_namespace(job: Job, control: Control, index: bytes) -> list[bytes]:
    """Some keys that start as the index does, as far as a brief scan finds any."""
    namespace, colon, _ = index.partition(b":")
    if not colon:
        return []
    near = replace(job, source=Keyspace(), selection=Selection(prefix=namespace + colon))
    try:
        return list(first_keys(near, control, _NEARBY_S, at_most=_SAMPLE_KEYS).weights)
    except FailedError:
        return []  # the user may not SCAN


def _shared_words(template: KeyTemplate, index: bytes) -> int:
    """`job:{}` has one with `jobs:done`."""
    ours, theirs = (
        {word.removesuffix(b"s") for word in _WORD.findall(text.lower())}
        for text in (template.text, index)
    )
    return len(ours & theirs)


def _templates(keys: Iterable[bytes]) -> Iterator[KeyTemplate]:
    for key in keys:
        if len(key) <= _LONGEST_KEY:
            found = (
                each for kind in _SEGMENTS for each in islice(kind.finditer(key), _MOST_SEGMENTS)
            )
            around = [KeyTemplate(key[: each.start()], key[each.end() :]) for each in found]
            prefixes = [KeyTemplate(before) for before, _ in around]
            yield from filter(any, dict.fromkeys(prefixes + around))
