"""Reading a policy's TOML file strictly: a setting that is ignored protects nothing."""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from keysweep.errors import RefusedError, refusals_about
from keysweep.keys.folding import IP6, KINDS, literal_regex
from keysweep.keys.glob import Glob
from keysweep.keys.key_template import KeyTemplate
from keysweep.keys.policy import Pattern, Policy, Protection, Rule
from keysweep.spec import options as opt
from keysweep.spec.kinds import (
    Choice,
    Count,
    Duration,
    FilePath,
    Flag,
    Option,
    Size,
    Text,
    Texts,
    meant,
)
from keysweep.spec.spelling import call
from keysweep.storage.files import read_text
from keysweep.storage.toml_file import Tables, TomlFile
from keysweep.text import KeyText, show, show_path

VERSION = 1
MAX_PATTERNS = 10_000
_MAX_SIZE = Size("max_size", is_positive=True)
_TOP: list[Option[Any]] = [
    Text("separator"),
    *(Texts(name) for name in ("namespaces", "protected")),
    _MAX_SIZE,
    Tables("rule"),
]
_RULE: list[Option[Any]] = [
    Text("match"),
    Texts("except"),
    Flag("require_ttl"),
    Duration("max_ttl", is_positive=True),
    _MAX_SIZE,
    Flag("delete"),
    Duration("max_age", is_positive=True),
    Choice("score_unit", choices=opt.SCORE_UNIT.choices),
    Count("max_length", is_positive=True),
    Choice("keep", choices=("head", "tail")),
    Text("dangling"),
]
# Their refusals name the setting, and not a flag.
_TOP, _RULE = ([replace(each, flags=each.name) for each in table] for table in (_TOP, _RULE))
_SYNONYMS = {"pattern": "match", "shape": "match", "exclude": "except", "ttl": "max_ttl"}
_SYNONYMS |= {"older_than": "max_age", "maxlen": "max_length"}
_HINTS = {
    **{name: f"did you mean {ours}?" for name, ours in _SYNONYMS.items()},
    **{option.name: "it must be above the first [[rule]]" for option in _TOP},
    **{option.name: "it belongs under a [[rule]] heading" for option in _RULE},
    "version": "it must be above the first [[rule]]",
}
_PLACEHOLDERS = [kind.decode() for kind in KINDS if kind != IP6]


def protection_in_force(given: FilePath | None) -> Protection:
    """The keys that the given file or KEYSWEEP_POLICY protects. Both always apply."""
    return Protection(map(read_policy, _paths_in_force(given)))


def policy_digest(given: FilePath | None) -> str:
    """Of the text of those files, whatever their names and line endings."""
    texts = sorted({read_text(path).strip() for path in _paths_in_force(given)})
    return hashlib.sha256("\0".join(texts).encode()).hexdigest() if texts else "none"


def _paths_in_force(given: FilePath | None) -> list[FilePath]:
    paths = (given, os.environ.get("KEYSWEEP_POLICY"))
    if paths[1] == "":
        raise RefusedError(
            "KEYSWEEP_POLICY is set but empty (a variable that failed to expand?), so nothing "
            "would be protected; give it a file, or unset it"
        )
    return [path for path in paths if path is not None]


def read_policy(path: FilePath) -> Policy:
    with refusals_about(f"policy {show_path(path)}"):
        advice = f"{call('audit')} writes an example, with {opt.SUGGEST_POLICY}"
        file = TomlFile(Path(path), VERSION, advice)
        file.hints = _HINTS
        top = file.top(_TOP)
        policy = file.build("", _policy, {n: top[n] for n in top if n not in ("version", "rule")})
        separator = policy.separator.decode()
        rules = []
        for at in range(len(top.get("rule", ()))):
            make = partial(_rule, separator, file.line_of("rule", at))
            rules.append(file.build("rule", make, file.table("rule", _RULE, at=at), at))
        _refuse_contradictions(rules, Protection([policy]))
    of_rules = [pattern for rule in rules for pattern in (rule.match, *rule.excepted)]
    _note_text(policy.protected_text, policy.protected, separator)
    _note_text(policy.text, [*policy.protected, *(policy.namespaces or ()), *of_rules], separator)
    return replace(policy, rules=tuple(rules))


def _refuse_contradictions(rules: list[Rule], protection: Protection) -> None:
    for rule in (rule for rule in rules if rule.removes):
        if protection.covers(key := rule.match.example) and rule.matcher()(key):
            raise RefusedError(
                f"the rule at line {rule.line} would remove data from keys such as {show(key)}, "
                "which are protected; take out the rule, or narrow what is protected"
            )
        for other in rules:
            if why := rule.contradiction(other):
                raise RefusedError(
                    f"the rules at lines {rule.line} and {other.line} contradict each other: "
                    f"{why}; take those keys out of one rule, with except"
                )


def _policy(
    separator: str = ":",
    namespaces: Sequence[str] | None = None,
    protected: Sequence[str] = (),
    max_size: int | None = None,
) -> Policy:
    if not separator:
        raise RefusedError("it is empty; leave it out to use a colon")
    if namespaces is not None:
        namespaces = [n.removesuffix(f"{separator}*").removesuffix(separator) for n in namespaces]
    return Policy(
        separator=separator.encode(),
        namespaces=None if namespaces is None else _patterns(namespaces, separator),
        protected=_protected(protected, separator),
        max_bytes=max_size,
    )


def _note_text(text: KeyText, patterns: Iterable[Pattern], separator: str) -> None:
    for pattern in patterns:
        text.encode(pattern.text.decode() + separator)


def _rule(separator: str, line: int, **given: Any) -> Rule:
    excepted = _whole_key_patterns(given.get("except", ()), separator)
    if "match" not in given:
        raise RefusedError('say which keys it is for, as in match = "session:*"')
    rule = Rule(
        match=_whole_key_patterns([given["match"]], separator)[0],
        excepted=excepted,
        require_ttl=given.get("require_ttl", "max_ttl" in given),
        max_ttl_s=given.get("max_ttl"),
        max_bytes=given.get("max_size"),
        delete=given.get("delete", False),
        max_age_s=given.get("max_age"),
        score_unit=given.get("score_unit"),
        max_length=given.get("max_length"),
        keep=given.get("keep"),
        dangling=given["dangling"].encode() if "dangling" in given else None,
        line=line,
    )
    if rule.dangling is not None:
        KeyTemplate.parse("the template", rule.dangling)
    for name, needed in (("keep", "max_length"), ("score_unit", "max_age")):
        if name in given and needed not in given:
            raise RefusedError(f"{name} goes with {needed}; add that, or take it out")
    if rule.delete and (others := sorted(given.keys() - {"match", "except", "delete"})):
        raise RefusedError(f"delete contradicts {others[0]}, which is for keys that stay")
    if why := rule.conflict(rule):
        raise RefusedError(f"{why}; trim such sets by max_age alone")
    if not (rule.require_ttl or rule.max_ttl_s or rule.max_bytes or rule.removes):
        raise RefusedError(
            "it asks for nothing; add require_ttl = true, max_ttl, max_size, delete = true, "
            "max_age, max_length or dangling"
        )
    if rule.removes and not Glob.parse(rule.match.glob).prefix.strip(separator.encode()):
        raise RefusedError(
            'a rule that deletes keys or entries needs a literal prefix, as in match = "tmp:*"'
        )
    return rule


def _protected(texts: Sequence[str], separator: str) -> tuple[Pattern, ...]:
    """A bare word may be meant as a namespace, as it is in `namespaces`; so it protects both."""
    below = b"(?:%s.*)?" % literal_regex(separator.encode())
    return tuple(
        replace(pattern, regex=pattern.regex + below)
        if re.fullmatch(r"[\w.-]+", text) and separator not in text
        else pattern
        for text, pattern in zip(texts, _whole_key_patterns(texts, separator), strict=True)
    )


def _whole_key_patterns(texts: Sequence[str], separator: str) -> tuple[Pattern, ...]:
    for text in texts:
        if not text or text.endswith(separator) or text != text.strip():
            whole = text.strip()
            if whole.endswith(separator):
                whole += "*"
            raise RefusedError(
                f"a pattern must match the whole key, so {show(text.encode())} looks wrong; "
                + (f"did you mean {show(whole.encode())}?" if whole else "fill it in")
            )
    return _patterns(texts, separator)


def _patterns(texts: Sequence[str], separator: str) -> tuple[Pattern, ...]:
    if len(texts) > MAX_PATTERNS:
        raise RefusedError(f"it may hold {MAX_PATTERNS:,} patterns at most")
    for word in re.findall(r"<\w+>", "\n".join(texts)):
        if word not in _PLACEHOLDERS:
            raise RefusedError(f"unknown placeholder {word}: {meant(word, _PLACEHOLDERS)}")
    return tuple(Pattern.parse(text.encode(), separator.encode()) for text in texts)
