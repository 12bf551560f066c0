"""From a shape back to its keys: a glob for the server, and a regex that makes it exact."""

from collections.abc import Iterator

from keysweep.keys import folding
from keysweep.keys.folding import (
    ID,
    IP,
    IP6,
    JAVA_FOLDED,
    KINDS,
    MAX_SEGMENTS,
    PLACEHOLDER,
    SPANNING,
)
from keysweep.keys.glob import escape
from keysweep.keys.shape_tree import Branch, T
from keysweep.keys.shapes import Shape


def glob_of(shape: Shape[T], *, below: bool = False) -> bytes:
    """Matches all keys of the shape, or all keys below it, and possibly others."""
    pieces = PLACEHOLDER.split(shape.text + shape.separator if below else shape.text)
    glob = b"*".join(map(escape, pieces))
    if below:
        glob += b"*"
    return glob.replace(escape(JAVA_FOLDED), JAVA_FOLDED)


def is_glob_exact(shape: Shape[T]) -> bool:
    spans = any(
        folded in SPANNING
        for at in range(len(shape.segments))
        for folded in _siblings_at(shape, at)
    )
    return not (shape.has_ids or spans or JAVA_FOLDED in shape.text)


def may_select(template: bytes, shape: Shape[T]) -> bool:
    """Whether a key of the shape may fit the template, in which a placeholder is any text."""
    text, separator = shape.text, shape.separator
    if not PLACEHOLDER.search(template) and JAVA_FOLDED not in template:
        return template == text  # a key has only one shape
    if not shape.has_ids and JAVA_FOLDED not in text + template:
        return folding.fits(PLACEHOLDER.sub(ID, template), text)
    spans = len(shape.segments) == MAX_SEGMENTS or {IP, *SPANNING} & {*shape.segments}
    is_too_short = template.count(separator) > text.count(separator) and not spans
    return not is_too_short and folding.may_overlap(template, text)


def regex_of(shape: Shape[T], *, below: bool = False) -> bytes:
    """For a whole key, with DOTALL. It leaves out what the tree has put in other shapes."""
    separator = folding.literal_regex(shape.separator)
    parts = []
    for at, folded in enumerate(shape.segments):
        any_id = b".*" if at == MAX_SEGMENTS - 1 else any_segment(shape.separator)
        branch = shape.branches[at + 1]
        part = _any_of(
            (folded, *branch.merged), _with_token_length(any_id, folded, branch), separator
        )
        if taken := tuple(_competing_siblings(shape, at, below=below)):
            others = _any_of(taken, any_id, separator)
            part = b"(?!%s(?:%s|\\Z))%s" % (others, separator, part)
        parts.append(part)
    regex = separator.join(parts)
    return regex + separator + b".*" if below else regex


def _with_token_length(any_id: bytes, folded: bytes, branch: Branch[T]) -> bytes:
    """Match only ids as long as the tokens, in case the sample missed a `session:config`."""
    if not branch.has_tokens or PLACEHOLDER.findall(folded) != [ID]:
        return any_id
    around = len(folded) - len(ID)
    lengths = dict.fromkeys((branch.shortest - around, branch.longest - around))
    return any_id.removesuffix(b"*") + b"{%s}" % b",".join(b"%d" % n for n in lengths)


def any_segment(separator: bytes) -> bytes:
    text = folding.literal_regex(separator)
    return b"[^%s]*" % text if len(separator) == 1 else b"(?:(?!%s).)*" % text


def _competing_siblings(shape: Shape[T], at: int, *, below: bool) -> Iterator[bytes]:
    """The siblings of one segment that would fit it, but have their own shapes."""
    own, length = shape.segments[at], len(shape.segments) - at - 1
    if own in SPANNING:
        return
    for folded, sibling in _siblings_at(shape, at).items():
        example = folding.example_of(folded)
        if folded in SPANNING:
            example = example.partition(shape.separator)[0]
        elif not (below or _ends_after(sibling, length)):
            continue
        is_narrower = folding.specificity(folded) < folding.specificity(own) or folded in SPANNING
        crosses = sibling.plain and own.endswith(ID) and folding.may_overlap(own, folded)
        overlaps = (crosses and ID in folded) or folding.fits(own, example)
        if sibling is not shape.branches[at + 1] and is_narrower and overlaps:
            yield folded


def _siblings_at(shape: Shape[T], at: int) -> dict[bytes, Branch[T]]:
    children = shape.branches[at].children
    return {folded: c for main, c in children.items() for folded in (main, *c.merged)}


def _ends_after(branch: Branch[T], segments: int) -> bool:
    if not segments:
        return branch.load is not None
    return any(_ends_after(child, segments - 1) for child in branch.children.values())


def _any_of(choices: tuple[bytes, ...], any_id: bytes, separator: bytes) -> bytes:
    regexes = [folding.segment_regex(folded, any_id) for folded in choices]
    if IP6 in choices:  # as in splitting, it takes all the groups that it can
        regexes[choices.index(IP6)] = b"(?>%s(?=%s|\\Z))" % (KINDS[IP6][0], separator)
    return regexes[0] if len(regexes) == 1 else b"(?:%s)" % b"|".join(regexes)
