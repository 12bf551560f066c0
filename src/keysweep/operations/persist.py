"""Remove the TTL from keys, so that they never expire."""

import time
from collections.abc import Sequence
from typing import Any, ClassVar, Unpack

from keysweep.actions import Action
from keysweep.actions.expiring import SetTtl, TtlChange
from keysweep.actions.inspecting import Skip
from keysweep.actions.membership import IsListed
from keysweep.actions.saving import SaveTtls, SetSavedTtl
from keysweep.client.node import Node
from keysweep.client.probes import clock_offset_s, may_run, stop_touching
from keysweep.engine.events import Result
from keysweep.errors import RefusedError
from keysweep.keys.conditions import Conditions, Fact, Facts
from keysweep.keys.expiry import NO_EXPIRY, Rule
from keysweep.keys.selection import Selection
from keysweep.spec import options as opt
from keysweep.spec.kinds import FilePath, Option
from keysweep.sweep.change import Wording, require_memory_metrics, require_scripting
from keysweep.sweep.driver import sweep
from keysweep.sweep.filtered import FilteredChange
from keysweep.sweep.spec import ChangeOptions, Spec, Targets


def persist(
    target: Targets,
    selection: str | bytes | Selection,
    *,
    backup: FilePath | None = None,
    counts: FilePath | None = None,
    missing_ok: bool = False,
    trust_idle_time: bool = False,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[ChangeOptions],
) -> Result:
    """Take away the selected keys' TTLs."""
    return sweep(Spec.of(Persist, locals()))


class Persist(FilteredChange):
    """Also the base of any change of TTLs."""

    name = "persist"
    options: ClassVar[Sequence[Option[Any]]] = (opt.BACKUP, opt.COUNTS, *FilteredChange.options)
    would = "keys would lose their TTL"
    examples = {
        "Show a preview, ask, then remove the TTLs": (
            "keysweep persist 'config:*' -u redis://localhost"
        ),
        "Save the old TTLs in a file first, so that it can be undone": (
            "keysweep persist 'config:*' --backup ttls.backup -u redis://localhost"
        ),
    }
    common = "--url --db --dry-run --backup --yes"
    wording = Wording(
        label="Persist",
        action="remove the TTL from",
        done="changed",
        without_backup="the old TTLs are not kept",
    )
    needs: frozenset[Fact] = frozenset({"ttl_ms"})
    converges = ends_ttls = True
    backup_kind = "ttls"
    about_field_ttls = (
        "Only the TTL of a key itself is removed. Fields with a TTL of their own still expire, and "
        "a hash goes with its last field; HPERSIST removes those TTLs."
    )
    ttl_change = TtlChange(Rule("xx"), NO_EXPIRY)

    @property
    def identity(self) -> str:
        change = self.ttl_change
        return repr((change.rule.flags, change.amount_ms, change.is_relative))

    def prepare(self) -> None:
        super().prepare()
        self.cost = 15 if self.backup_path else 5
        self._clock_offset_s = clock_offset_s(self.job.target.nodes[0].link)
        self.note_field_ttls(self.about_field_ttls)

    def from_now_ms(self, amount_ms: int) -> int:
        """The TTL that an amount of this change comes to, by the server's clock."""
        if self.ttl_change.is_relative:
            return amount_ms
        return amount_ms - int((time.time() + self._clock_offset_s) * 1000)

    def skips(self, key: bytes, facts: Facts) -> Skip | None:
        rule, new_ttl_ms = self.ttl_change.rule, self.from_now_ms(self.ttl_change.amount_for(key))
        return None if rule.allows(facts.ttl_ms, new_ttl_ms) else Skip(rule.why_skipped)

    def admit(self, node: Node) -> None:
        require_scripting(node, "a change of TTL")
        super().admit(node)
        if self.ttl_change.rule.adds_ttls:
            require_memory_metrics(node, "a new TTL")
        stop_touching(node.link)
        if self.backup_path and not (
            may_run(node.link, b"PERSIST") and may_run(node.link, b"PEXPIREAT", b"never")
        ):
            raise RefusedError(
                f"{node.address} would not let this user restore the backup; "
                "allow it +persist +pexpireat"
            )

    def changing(self, node: Node, conditions: Conditions, is_listed: IsListed) -> list[Action]:
        if not self.backup:
            return [SetTtl(conditions, self.ttl_change)]
        settings = (conditions, self.ttl_change, self.backup)
        return [SaveTtls(*settings), SetSavedTtl(*settings)]
