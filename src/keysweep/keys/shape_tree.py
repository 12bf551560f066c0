"""Grouping keys into a tree of shapes, one level for each segment, in bounded memory.

A segment is an id if it looks like one (folding.py). It is also an id if its position has many
different values, as in `user:ann`, `user:bob`, ...; these are grouped as `user:<id>`. From then on
the parent is "collapsed": it gets no new branches for words, so the count of a word that does have
its own branch is always complete.

What stands around an id, as in `u<int>` or `b-<id>-notify`, is a guess. It gets a branch at once,
which is merged into the plain `<id>` unless more ids have it than chance explains.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import median
from typing import Generic, Protocol, Self, TypeVar

from keysweep.keys import folding
from keysweep.keys.folding import HEX, HEX_DIGITS, ID, INT, IP, IP6, KINDS, PLACEHOLDER
from keysweep.keys.glob import common_start

MAX_BRANCHES = 8000  # past this, only the chains of `<id>` under them can be added
_COMPACT_EVERY = 2000  # new branches
_DIGITS = frozenset(b"%d" % digit for digit in range(10))
_MAX_SIBLINGS = 12
_MAX_NAMESPACES = 48  # a shared server has dozens
_MIXED_SIBLINGS = 30  # beside words with many keys, fewer than this are a schema
_MANY_SIBLINGS = 100
_MANY_NAMESPACES = 1000
_FEW_KEYS = 4
_TOKEN_LENGTH_TOLERANCE = 2  # bytes by which the tokens of one kind may differ in length
_LONG_WORD = re.compile(rb"[a-zA-Z]{16,}")  # few words are that long, and most secrets are
_OUTLIER = 20  # times the median key count of the siblings
_LEAST_ALPHABET = 32  # of random tokens, to tell how often they share an affix by chance
_END = None  # in place of a next segment
_WIDENINGS = ((INT, HEX), (HEX, ID), (INT, ID))


class ShapeData(Protocol):
    """The data that is collected about the keys of one shape."""

    def extend(self, other: Self, /) -> None: ...


T = TypeVar("T", bound=ShapeData)


class Branch(Generic[T]):
    __slots__ = (
        *("merged", "children", "has_words", "is_collapsed", "is_id", "is_varied", "keys", "load"),
        *("longest", "shortest", "prefix", "for_words", "_ids", "_has_word_like_ids"),
        *("plain", "takes_guesses"),
    )

    def __init__(self, first: bytes, *, is_id: bool) -> None:
        self.children: dict[bytes, Branch[T]] = {}
        self.load: T | None = None  # of the keys that end here
        self.keys = 0  # here and below
        self.is_id = is_id
        self.is_collapsed = False
        self.plain: bytes | None = None  # for a guess, how its segments fold without it
        self.takes_guesses = True
        self.prefix = first[:64]  # what all of its segments start with
        self.is_varied = False
        self.shortest = self.longest = len(first)
        self.has_words = False  # some of its segments look like words, and may not be ids
        self.merged: tuple[bytes, ...] = ()  # other folded segments that were merged into this one
        # The child `<id>`, once every new word is known to go there without changing it.
        self.for_words: Branch[T] | None = None
        self._ids: list[bytes] | None = None  # the children that are ids, most specific first
        self._has_word_like_ids = False  # such as `cache<id>`

    @property
    def has_tokens(self) -> bool:
        """Whether it has several segments, all of about the same length."""
        return self.keys > _FEW_KEYS and self.longest - self.shortest <= _TOKEN_LENGTH_TOLERANCE

    @property
    def followers(self) -> set[bytes | None]:
        return {*self.children} if self.load is None else {*self.children, _END}

    def narrow_prefix(self, segment: bytes) -> None:
        self.prefix, self.is_varied = common_start(self.prefix, segment), True

    def note_lengths(self, shortest: int, longest: int) -> None:
        self.shortest, self.longest = min(self.shortest, shortest), max(self.longest, longest)

    def size(self) -> int:
        return 1 + sum(map(Branch.size, self.children.values()))

    def id_branch_for(self, segment: bytes) -> bytes:
        """The id branch for a value that gets no branch of its own."""
        if self._ids is None:
            ids = [folded for folded, child in self.children.items() if child.is_id]
            self._ids = sorted(ids, key=folding.specificity)
            self._has_word_like_ids = any(f not in KINDS and folding.may_fit_word(f) for f in ids)
        for folded in self._ids:
            if folding.fits(folded, segment):
                return folded
        return ID

    def note_word(self, child: "Branch[T]") -> None:
        """`id_branch_for` has put a word in this child. Later words may then skip the regexes."""
        if child is self.children.get(ID) and not (child.prefix or self._has_word_like_ids):
            self.for_words = child

    def put(self, folded: bytes, child: "Branch[T]") -> None:
        self.children[folded] = child
        if child.is_id:
            self._ids = self.for_words = None

    def drop_guesses(self, guesses: Iterable[bytes]) -> None:
        self.takes_guesses, self._ids = False, None
        for folded, child in [(each, self.children.pop(each)) for each in list(guesses)]:
            plain, child.plain = child.plain or ID, None
            self.add_child(self.branch_for_guess(folding.example_of(folded), plain), child)

    def branch_for_guess(self, segment: bytes, plain: bytes) -> bytes:
        """Where a segment goes whose guess has no branch: to a wider guess, if there is one."""
        found = self.id_branch_for(segment)
        return found if found != ID and self.children[found].plain else plain

    def collapse(self, values: Iterable[bytes]) -> None:
        self.is_collapsed = True
        leaving = [(v, self.children.pop(v)) for v in list(values) if v not in KINDS]
        self._ids = None
        for folded, child in leaving:
            self.add_child(folded, child)

    def add_child(self, folded: bytes, child: "Branch[T]") -> None:
        if self.is_collapsed and folded not in self.children and folded not in KINDS:
            folded = self.id_branch_for(folding.example_of(folded))
            child.has_words, child.is_id = child.has_words or not child.is_id, True
        if existing := self.children.get(folded):
            existing._merge(child)
        else:
            self.put(folded, child)

    def _merge(self, other: "Branch[T]") -> None:
        self.keys += other.keys
        self.is_varied |= other.is_varied
        self.has_words |= other.has_words
        self.note_lengths(other.shortest, other.longest)
        if other.prefix != self.prefix:
            self.narrow_prefix(other.prefix)
        if self.load is None:
            self.load = other.load
        elif other.load is not None:
            self.load.extend(other.load)
        if other.is_collapsed:  # its `<id>` may hold any word that it has no branch for
            self.collapse(self.children.keys() - other.children.keys())
        if not other.takes_guesses:
            self.drop_guesses(
                [f for f, child in self.children.items() if child.plain and f not in other.children]
            )
        for folded, child in other.children.items():
            self.add_child(folded, child)


class ShapeTree(Generic[T]):
    def __init__(
        self, new_load: Callable[[], T], separator: bytes = b":", words: Iterable[bytes] = ()
    ) -> None:
        """`words` are never treated as ids, whatever they look like."""
        self.separator = separator
        self.root: Branch[T] = Branch(b"", is_id=False)
        self._new_load = new_load
        self._words = frozenset(word for word in words if not PLACEHOLDER.search(word))
        self._size = 1
        self._compact_at = _COMPACT_EVERY
        self._is_full = False

    def place(self, keys: list[bytes]) -> Iterator[T]:
        """Add the keys, and yield the data of each one's shape. Each is valid until the next."""
        root = self.root
        for segments in folding.split_keys(keys, self.separator):
            if self._size > self._compact_at:
                self._compact()
            if root.is_collapsed and len(segments) > 1 and segments[0] not in root.children:
                self._admit_namespace(segments[0])
            branch = root
            for segment in segments:
                child = branch.children.get(segment)
                if child is None:
                    # The usual ids need no call: a number, a digest, or one of many words.
                    if segment.isdigit() and segment not in self._words:
                        child = branch.children.get(INT)
                    elif segment.lstrip(HEX_DIGITS):
                        child = branch.for_words if segment.isalpha() else None
                    elif segment not in self._words:
                        child = branch.children.get(HEX)
                    if child is None or not child.shortest <= len(segment) <= child.longest:
                        child = self._child(branch, segment)
                elif child.is_id:
                    child = self._child(branch, segment)
                child.keys += 1
                branch = child
            if branch.load is None:
                branch.load = self._new_load()
            yield branch.load

    def _admit_namespace(self, word: bytes) -> None:
        """Bare ids at the top, however many, leave `events:orders` its own branch."""
        ids = self.root.children.get(ID)
        has_room = ids and not ids.children and len(self.root.children) < _MANY_SIBLINGS
        is_word = has_room and not PLACEHOLDER.search(folding.fold(word))
        if is_word and self.root.id_branch_for(word) == ID:
            self.root.put(word, Branch(word, is_id=False))

    def _child(self, parent: Branch[T], segment: bytes) -> Branch[T]:
        # In Django's `:1:name` the digit is a version.
        is_version = segment in _DIGITS and parent is self.root.children.get(b"")
        folded = segment if is_version or segment in self._words else folding.fold(segment)
        if folded.endswith(ID) and (guess := folding.with_affixes(segment, folded)) != folded:
            folded = self._guess(parent, guess, folded, segment)
        if folded not in parent.children:
            folded = self._add_branch(parent, folded, segment)
        child = parent.children[folded]
        if not segment.startswith(child.prefix):
            child.narrow_prefix(segment)
        if not child.shortest <= len(segment) <= child.longest:
            child.note_lengths(len(segment), len(segment))
        return child

    def _guess(self, parent: Branch[T], guess: bytes, plain: bytes, segment: bytes) -> bytes:
        if guess not in parent.children:
            if self._is_full or parent.is_collapsed or not parent.takes_guesses:
                return parent.branch_for_guess(segment, plain)
            parent.children[self._add_branch(parent, guess, segment)].plain = plain
        return guess

    def _add_branch(self, parent: Branch[T], folded: bytes, segment: bytes) -> bytes:
        is_word = not PLACEHOLDER.search(folded)
        if self._is_full and parent is not self.root:
            parent.is_collapsed, folded = True, folded if folded in folding.SPANNING else b""
        if parent.is_collapsed and folded not in KINDS:
            folded = parent.id_branch_for(segment)
        if folded not in parent.children:
            parent.put(folded, Branch(segment, is_id=bool(PLACEHOLDER.search(folded))))
            self._size += 1
        child = parent.children[folded]
        if is_word and child.is_id:
            child.has_words = True
            parent.note_word(child)
        return folded

    def _compact(self) -> None:
        def compact(branch: Branch[T], depth: int) -> None:
            if len(branch.children) >= _MANY_SIBLINGS:
                _settle_guesses(branch)
            if len(branch.children) >= (_MANY_SIBLINGS if depth else _MANY_NAMESPACES):
                _collapse_if_ids(branch, depth)
            for child in branch.children.values():
                compact(child, depth + 1)

        compact(self.root, 0)
        self._size = self.root.size()
        self._is_full |= self._size > MAX_BRANCHES
        self.root.is_collapsed |= self._is_full and len(self.root.children) >= _MANY_NAMESPACES
        self._compact_at = self._size + _COMPACT_EVERY

    def finish(self) -> Branch[T]:
        """Decide which segments are ids. No key may be added after this."""
        _finalize(self.root, 0)
        return self.root


def _finalize(branch: Branch[T], depth: int) -> None:
    if not branch.children:  # most are leaves
        branch.is_collapsed = False
        return
    was_collapsed = branch.is_collapsed
    _settle_guesses(branch)
    if lookalikes := dict.fromkeys([*_lookalikes(branch), *_long_lookalikes(branch)]):
        branch.collapse(lookalikes)
        branch.is_collapsed = was_collapsed
    _collapse_if_ids(branch, depth)
    branch.is_collapsed = False
    children = branch.children
    # A few random ids are all digits, or all hex digits, by chance.
    for narrow, wide in _WIDENINGS:
        for folded in [folded for folded in children if narrow in folded]:
            existing = children.get(widened := folded.replace(narrow, wide))
            is_nearest = (
                wide == HEX or INT not in folded or folded.replace(INT, HEX) not in children
            )
            if existing and is_nearest and existing.keys > 4 * children[folded].keys:
                if wide != ID:
                    existing.merged += (folded,)
                branch.add_child(widened, children.pop(folded))
    if IP6 in children:
        branch.add_child(IP, children.pop(IP6))
        children[IP].merged += (IP6,)
    for folded in list(children):
        if (named := _with_common_word(folded, children[folded])) not in children:
            children[named] = children.pop(folded)
    for child in children.values():
        _finalize(child, depth + 1)


def _settle_guesses(branch: Branch[T]) -> None:
    """Keep the affixes that ids share, and let `u7` and `u42` join `u<int>`."""
    children = branch.children
    words: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for folded, child in children.items():
        if not child.is_id and (family := folding.numbered(folded)):
            words[family].append(folded)
    ids = sorted((f for f in children if ID in f), key=lambda f: -children[f].keys)[:_MAX_SIBLINGS]

    def is_shared(folded: bytes, child: Branch[T]) -> bool:
        by_chance: float = sum(
            4 * children[wide].keys * _LEAST_ALPHABET ** (len(wide) - len(folded))
            for wide in ids
            if len(wide) < len(folded)
            and children[wide].shortest <= child.longest <= children[wide].longest
            and folding.fits(wide, folding.example_of(folded))
        )
        return child.is_varied and child.keys > _FEW_KEYS + by_chance

    guesses = {f: is_shared(f, child) for f, child in children.items() if child.plain}
    if sum(guesses.values()) > _MIXED_SIBLINGS:  # so many are values, such as users' names
        guesses = dict.fromkeys(guesses, False)
    for family, members in words.items():
        rare = sum(children[member].keys <= _FEW_KEYS for member in members)
        is_open = branch.takes_guesses and not branch.is_collapsed
        if guesses.get(family) or (is_open and rare > _MAX_SIBLINGS):
            guesses[family] = True
            for child in map(children.pop, members):
                child.is_id, child.plain = True, ID
                branch.add_child(family, child)
    if not all(guesses.values()):
        branch.drop_guesses(folded for folded, is_kept in guesses.items() if not is_kept)


def _collapse_if_ids(branch: Branch[T], depth: int) -> None:
    """Merge the children that look like ids: each has few keys, and many are followed alike."""
    children, most_words = branch.children, _MAX_SIBLINGS if depth else _MAX_NAMESPACES
    counts = {folded: child.keys for folded, child in children.items()}
    if len(counts) <= (_MAX_SIBLINGS if branch.is_collapsed else most_words):
        return
    few: float = _FEW_KEYS
    if len(counts) >= (_MANY_SIBLINGS if depth else _MANY_NAMESPACES):
        few = min(sum(counts.values()) / _MAX_SIBLINGS, _OUTLIER * median(counts.values()))
    values = [folded for folded, keys in counts.items() if keys <= few or folded == ID]
    followers = Counter(each for folded in values for each in children[folded].followers)
    usual = {each for each, count in followers.items() if count > _MAX_SIBLINGS}
    lone = {f for f in values if not children[f].is_id and usual.isdisjoint(children[f].followers)}
    if len(lone) <= most_words:
        values = [folded for folded in values if folded not in lone]
    has_words = any(keys > few and not children[f].is_id for f, keys in counts.items())
    if len(values) > (_MIXED_SIBLINGS if has_words else _MAX_SIBLINGS):
        branch.collapse(values)


def _lookalikes(branch: Branch[T]) -> list[bytes]:
    """Tokens of one length that by chance read like a word, or start with a dash or a number."""
    found = []
    for pattern, tokens in branch.children.items():
        if not (ID in pattern and tokens.has_tokens):
            continue
        for folded, child in branch.children.items():
            is_rare = 4 * child.keys < tokens.keys and (child.is_id or child.keys <= _MAX_SIBLINGS)
            is_as_long = tokens.shortest <= child.shortest and child.longest <= tokens.longest
            is_namespace = not child.is_id and child.load is None and not tokens.children
            is_apart = is_namespace or (child.plain and not tokens.plain)
            is_alike = is_rare and is_as_long and not is_apart
            if is_alike and folding.fits(pattern, folding.example_of(folded)):
                found.append(folded)
    return found


def _long_lookalikes(branch: Branch[T]) -> list[bytes]:
    """Long words with few keys, exactly as long as a token beside them or as several others."""
    words = {
        folded: child.longest
        for folded, child in branch.children.items()
        if not child.is_id and child.keys <= _FEW_KEYS and _LONG_WORD.fullmatch(folded)
    }
    lengths = {length for length, count in Counter(words.values()).items() if count > _FEW_KEYS}
    if (tokens := branch.children.get(ID)) and tokens.shortest == tokens.longest:
        lengths.add(tokens.longest)
    return [folded for folded, length in words.items() if length in lengths]


def _with_common_word(folded: bytes, branch: Branch[T]) -> bytes:
    """Some libraries join a word and an id with nothing between, as in `sessions.cache<id>`."""
    head = folded.removesuffix(ID)
    if head == folded or not branch.is_varied or branch.keys <= _FEW_KEYS:
        return folded
    word = re.match(rb"[a-z]{2,16}(?![a-z])", branch.prefix[len(head) :])
    return head + word[0] + ID if word and branch.prefix.startswith(head) else folded
