"""Check the keys against a policy file, and exit 4 if any breaks a rule."""

from dataclasses import replace
from functools import partial
from typing import Unpack, cast

from keysweep.analysis.report import MEASURED, Verdict, unjudged_in
from keysweep.engine.events import Result
from keysweep.engine.run import run
from keysweep.keys.selection import Selection
from keysweep.operations._rules import Pass, Rules, steps_of
from keysweep.preview.sampling import other_databases
from keysweep.spec import options as opt
from keysweep.spec.kinds import File, FilePath
from keysweep.storage.policy_file import protection_in_force
from keysweep.sweep.driver import sweep
from keysweep.sweep.journal import Journal
from keysweep.sweep.operation import Operation
from keysweep.sweep.spec import RunOptions, Spec, Targets

POLICY = File(
    "policy", "FILE", "Check the keys against this policy file. By default it is KEYSWEEP_POLICY."
)


def check(
    target: Targets,
    policy: FilePath,
    selection: str | bytes | Selection = "*",
    *,
    all_dbs: bool = False,
    targets: FilePath | None = None,
    **options: Unpack[RunOptions],
) -> Verdict:
    """Hold every selected key against the policy file. It never passes if it missed any."""
    return cast(Verdict, sweep(Spec.of(Check, locals())))


class Check(Operation):
    name = "check"
    options = (POLICY, opt.ALL_DBS)
    result_type = Verdict
    examples = {
        "Write a first policy file from the keys that exist now": (
            "keysweep audit --suggest-policy -u redis://localhost > policy.toml"
        ),
        "Check every key against it": ("keysweep check --policy policy.toml -u redis://localhost"),
    }
    common = "--policy --url --db --json"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        spec.selection.require_filled()
        self._rules = Rules(spec[POLICY], spec.selection)
        self.needs_every_node = self._rules.needs_every_node
        self.texts = [self._rules.policy.text]

    def run(self) -> None:
        if any(each.removes for each in self._rules.requirements):
            self.protection = protection_in_force(self.spec[POLICY])
        steps = steps_of(self, self._rules)
        for change in steps.values():
            change.prepare()
            for node in self.job.target.nodes:
                change.admit(node)
        scan = Pass(self, self._rules, steps, self._rules.needs(self.job))
        actions = partial(scan.actions, is_dry=True)
        job = replace(self.job, actions=actions, listed=scan.seen, listed_as=MEASURED)
        self.ended(ending := run(job, self.control, on_progress=self.on_progress))
        self.add_evidence(unjudged=unjudged_in(self.counts.skipped))
        for note in other_databases(job) if ending.is_complete and not self.counts.matched else ():
            self.note(note)
        self.fields |= scan.fields()

    def report(self, result: Result, journal: Journal) -> Result:
        return self._rules.report(result, journal)
