"""A policy as a list of requirements, each of which a key can violate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from keysweep import units
from keysweep.analysis.commands import NO_NAMESPACE, KeyPatterns, anchored
from keysweep.keys.conditions import Conditions, Facts
from keysweep.keys.folding import literal_regex
from keysweep.keys.policy import Policy, Rule, any_pattern
from keysweep.text import show


@dataclass(frozen=True, eq=False)
class Requirement:
    """One requirement. A key violates it if it matches `keys` and meets `conditions`."""

    kind: str
    title: str
    reason: str
    keys: KeyPatterns
    conditions: Conditions
    fix: tuple[str, ...] = ("scan",)  # the operation to suggest, and its options
    rule: Rule | None = None
    is_binding: bool = True  # else it only says which TTL a key gets that another rule wants one on
    types: tuple[str, ...] = ()  # if it is about the entries of such keys

    def is_broken_by(self, facts: Facts) -> bool:
        """Or may be, if it is about entries."""
        return facts.type in self.types if self.types else self.conditions.passes(facts)

    @property
    def row(self) -> tuple[str, int]:
        """The name and the line of its rule."""
        if self.rule:
            return show(self.rule.match.text), self.rule.line
        return "namespaces" if self.kind == "namespace" else "max_size", 0

    @property
    def removes(self) -> bool:
        return bool(self.types) or self.kind == "to-delete"

    @property
    def is_about_ttl(self) -> bool:
        return self.kind in ("missing-ttl", "long-ttl")

    @property
    def max_ttl_s(self) -> float | None:
        return self.rule.max_ttl_s if self.rule and self.is_about_ttl else None


def requirements_of(policy: Policy) -> list[Requirement]:
    requirements = []
    if policy.namespaces is not None:
        end = literal_regex(policy.separator)
        allowed = b"%s(?:%s|\\Z)" % (any_pattern(policy.namespaces), end)
        requirements.append(
            Requirement(
                "namespace",
                "Keys outside the allowed namespaces",
                "Add the namespace to the policy, or find the application that writes these "
                "keys and delete them.",
                KeyPatterns((b"*",), b"(?s:^(?!%s))" % allowed),
                Conditions(),
            )
        )
    for rule in policy.rules:
        requirements += (
            replace(_explained(r), rule=rule) for r in _of_rule(rule, policy.separator)
        )
    if policy.max_bytes is not None:
        own = b"|".join(rule.regex for rule in policy.rules if rule.max_bytes is not None)
        others = KeyPatterns(
            (b"*",), b"(?s:^(?!(?:%s)\\Z))" % own if own else b"^", needs_regex=bool(own)
        )
        requirements.append(_size_limit("Keys", others, policy.max_bytes))
    return requirements


def _explained(requirement: Requirement) -> Requirement:
    if requirement.fix[0] == "scan" or requirement.keys.namespace is not None:
        return requirement
    return replace(requirement, reason=f"{requirement.reason} {NO_NAMESPACE}")


def _of_rule(rule: Rule, separator: bytes) -> Iterator[Requirement]:
    name = show(rule.match.text)
    are_globs = all(each.glob == each.text for each in (rule.match, *rule.excepted))
    excludes = [each.glob for each in rule.excepted]
    keys = KeyPatterns(
        (rule.match.glob,), anchored(rule.regex), not are_globs, separator, excludes=excludes
    )
    # --spread adds to the TTL, and the sum must stay under the maximum.
    ttl = () if rule.max_ttl_s is None else _spread_under(rule.max_ttl_s)
    if rule.require_ttl or rule.max_ttl_s:
        yield Requirement(
            "missing-ttl",
            f"{name} without a TTL",
            "Make the application write them with SET ... EX, and update them with KEEPTTL.",
            keys,
            Conditions(no_ttl=True),
            ("expire", *ttl) if ttl else ("scan",),
            is_binding=rule.require_ttl,
        )
    if rule.max_ttl_s is not None:
        yield Requirement(
            "long-ttl",
            f"{name} with a TTL over {units.duration(rule.max_ttl_s)}",
            "Shorten the TTL that the application sets, or raise max_ttl in the policy.",
            keys,
            Conditions(ttl_over=rule.max_ttl_s),
            ("expire", "--lt", *ttl),
        )
    if rule.max_bytes is not None:
        yield _size_limit(name, keys, rule.max_bytes)
    mended = partial(Requirement, keys=keys, conditions=Conditions(), fix=("enforce",))
    limits = [f"older than {units.duration(rule.max_age_s)}"] if rule.max_age_s else []
    limits += [f"beyond {rule.max_length:,}"] if rule.max_length else []
    if limits:
        title = f"{name} with entries {' or '.join(limits)}"
        reason = "The policy wants them trimmed."
        yield mended("untrimmed", title, reason, types=("stream", "zset", "list"))
    if rule.dangling:
        title = f"{name} with members that have no key {show(rule.dangling)}"
        reason = "The policy wants those members removed."
        yield mended("dangling", title, reason, types=("hash", "set", "zset"))
    if rule.delete:
        title, reason = f"{name}, which are to be deleted", "The policy wants no such keys."
        yield mended("to-delete", title, reason)


def _spread_under(max_ttl_s: float) -> tuple[str, ...]:
    count, unit_s = units.whole_units(max_ttl_s) if max_ttl_s >= 7 else (10, max_ttl_s / 10)
    spread = max(1, count // 10)
    ttl, window = (units.exact_duration(each * unit_s) for each in (count - spread, spread))
    return ("--ttl", ttl, "--spread", window)


def _size_limit(name: str, keys: KeyPatterns, max_bytes: int) -> Requirement:
    return Requirement(
        "too-large",
        f"{name} larger than {units.size(max_bytes)}",
        "Split or trim them (`keysweep members`), or raise max_size in the policy.",
        keys,
        Conditions(larger_than=max_bytes),
    )
