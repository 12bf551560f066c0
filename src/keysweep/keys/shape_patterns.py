"""From a shape back to its keys: a glob for the server, and a regex that makes it exact."""

from collections.abc import Iterator

from keysweep.keys import folding
from keysweep.keys.folding import ID, IP6, JAVA_FOLDED, KINDS, MAX_SEGMENTS, PLACEHOLDER, SPANNING
from keysweep.keys.glob import escape
from keysweep.keys.shape_tree import Branch, T
from keysweep.keys.shapes import Shape


def glob_of(shape: Shape[T], *, below: bool = False) -> bytes:
    """It takes all keys of the shape, or all that are below it, and perhaps others."""
    pieces = PLACEHOLDER.split(shape.text + shape.separator * below)
    glob = b"*".join(map(escape, pieces)) + b"*" * below
    return glob.replace(escape(JAVA_FOLDED), JAVA_FOLDED)


def is_glob_exact(shape: Shape[T]) -> bool:
    spans = any(
        folded in SPANNING for at in range(len(shape.segments)) for folded in _at(shape, at)
    )
    return not (shape.has_ids or spans or JAVA_FOLDED in shape.text)


def regex_of(shape: Shape[T], *, below: bool = False) -> bytes:
    """For a whole name, with DOTALL. It leaves out what the tree has put in other shapes."""
    separator = folding.literal_regex(shape.separator)
    steps = []
    for at, folded in enumerate(shape.segments):
        any_id = b".*" if at == MAX_SEGMENTS - 1 else any_segment(shape.separator)
        branch = shape.branches[at + 1]
        step = _either((folded, *branch.also), _as_long(any_id, folded, branch), separator)
        if taken := tuple(_rivals(shape, at, below=below)):
            others = _either(taken, any_id, separator)
            step = b"(?!%s(?:%s|\\Z))%s" % (others, separator, step)
        steps.append(step)
    return separator.join(steps) + (separator + b".*") * below


def _as_long(any_id: bytes, folded: bytes, branch: Branch[T]) -> bytes:
    """A sample can miss `session:config` among the tokens, and its length keeps it out."""
    if not branch.has_tokens or PLACEHOLDER.findall(folded) != [ID]:
        return any_id
    around = len(folded) - len(ID)
    lengths = dict.fromkeys((branch.shortest - around, branch.longest - around))
    return any_id.removesuffix(b"*") + b"{%s}" % b",".join(b"%d" % n for n in lengths)


def any_segment(separator: bytes) -> bytes:
    text = folding.literal_regex(separator)
    return b"[^%s]*" % text if len(separator) == 1 else b"(?:(?!%s).)*" % text


def _rivals(shape: Shape[T], at: int, *, below: bool) -> Iterator[bytes]:
    """The siblings of one segment that would fit it, but have their own shapes."""
    own, length = shape.segments[at], len(shape.segments) - at - 1
    if own in SPANNING:
        return
    for folded, sibling in _at(shape, at).items():
        example = folding.specimen(folded)
        if folded in SPANNING:
            example = example.partition(shape.separator)[0]
        elif not (below or _ends_after(sibling, length)):
            continue
        is_narrower = folding.narrowness(folded) < folding.narrowness(own) or folded in SPANNING
        if sibling is not shape.branches[at + 1] and is_narrower and folding.fits(own, example):
            yield folded


def _at(shape: Shape[T], at: int) -> dict[bytes, Branch[T]]:
    children = shape.branches[at].children
    return {folded: c for main, c in children.items() for folded in (main, *c.also)}


def _ends_after(branch: Branch[T], segments: int) -> bool:
    if not segments:
        return branch.load is not None
    return any(_ends_after(child, segments - 1) for child in branch.children.values())


def _either(choices: tuple[bytes, ...], any_id: bytes, separator: bytes) -> bytes:
    regexes = [folding.segment_regex(folded, any_id) for folded in choices]
    if IP6 in choices:  # as in splitting, it takes all the groups that it can
        regexes[choices.index(IP6)] = b"(?>%s(?=%s|\\Z))" % (KINDS[IP6][0], separator)
    return regexes[0] if len(regexes) == 1 else b"(?:%s)" % b"|".join(regexes)
