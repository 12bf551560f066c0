"""A seed draws an operation, a topology, a network and faults. What the servers hold is the judge.

CHAOS_SEEDS=200 runs seeds 0 to 199, and CHAOS_SEED=17,42 only those. A seed fixes what is drawn
but not the timing, so a failure may need a few tries to show again.
"""

import os
import time
from itertools import count
from random import Random
from signal import SIGKILL

import pytest
from chaos_app import Application
from chaos_commands import (
    Delete,
    DeleteIndexed,
    DeleteUntilMemory,
    Enforce,
    Expire,
    ExpireIndexed,
    Rename,
    Restore,
)
from chaos_entries import (
    EnforceDangling,
    EnforceTrim,
    EnforceTrimWithBackup,
    InsideKeys,
    PruneSets,
    RestoreEntries,
    Trim,
    TrimWithBackup,
)
from chaos_faults import (
    UNDO_CHANGES,
    draw_faults,
    move_keys,
    take_keys_out_of_the_index,
)
from chaos_judge import judge
from chaos_process import Invocation
from chaos_servers import OneServer, RecordingSelection, Sharded, patiently

COMMANDS = {
    "delete": [Delete],
    "backup": [Delete],
    "expire": [Expire],
    "index": [DeleteIndexed],
    "resume": [Delete, Delete, Expire, DeleteIndexed],
    "until-memory": [DeleteUntilMemory],
    "all-dbs": [Delete, Delete, Expire],
    "changing index": [DeleteIndexed, DeleteIndexed, ExpireIndexed],
    "plan": [Delete, Delete, Expire, DeleteIndexed],
    "rename": [Rename],
    "enforce": [Enforce],
    "trim": [Trim, EnforceTrim],
    "trim with backup": [TrimWithBackup, EnforceTrimWithBackup],
    "members": [PruneSets, EnforceDangling],
}
OPERATIONS = list(COMMANDS)
BACKUP_CHANCES = {"delete": 0, "backup": 1, "expire": 1, "index": 0.8}  # else a half
BACKUP_CHANCES |= {"trim": 0, "trim with backup": 1}
# Against 2 for one server and 1 for Sentinel. Less is promised, or can be judged, in a cluster.
CLUSTER_WEIGHTS = {"all-dbs": 0, "until-memory": 3, "changing index": 3}  # else 7
OWN_FAULTS = {"all-dbs": [move_keys], "changing index": [take_keys_out_of_the_index]}
NETWORKS = [None, (0.002, 0), (0.005, 0.005), (0.03, 0.001), (0.03, 0.02)]  # round trip, jitter


def seeds():
    if chosen := os.environ.get("CHAOS_SEED"):
        return [int(seed) for seed in chosen.split(",")]
    return range(int(os.environ.get("CHAOS_SEEDS", 3 * len(OPERATIONS))))


class Trial:
    def __init__(self, stack, servers, record, plan):
        """With the path of a `plan`, each command is planned and then applied."""
        self._plan = plan
        self._stack, self._servers, self._record = stack, servers, record
        self._started = time.monotonic()
        self._wrong_keys = set()
        self.broken = []

    def see_through(self, command, options, dice, *, stops, own_faults=()):
        """Run the command under faults, and resume it until it exits 0."""
        drawn = draw_faults(self._servers, dice, own_faults)
        faults = [(fault, Random(dice.random())) for fault in drawn]
        planned = len(faults)
        limits = [
            dice.choice([["--max-keys", dice.randint(60, 160)], ["--max-time", "2s"]])
            for _ in range(stops)
        ]
        if command.scans and self._servers.replicas and dice.random() < 0.2:
            options = [*options, "--scan-on", "replica"]
        resume = dice.choice([[], ["--resume"]])
        words = [*command.words, *options]
        if self._plan:
            self._write_plan(command, words)
            if command.scans and dice.random() < 0.5:
                self._outdate_plan(command, words, dice)
        for number in count():
            if number == 0 or command.wraps_round:
                command.app.created.clear()
                command.app.given_ttl.clear()
            limit = limits.pop() if limits else []
            pace = ["--rate", command.rate] if faults or limit else []
            start = ["apply", self._plan] if self._plan else words
            run = self._start(command, start + resume + pace + limit)
            is_early = number > 0 and dice.random() < 0.2  # a fault may hit its start or preview
            if not is_early:
                patiently(run.has_begun)
            self._strike(run, faults)
            if (code := self._end(run)) == 0:
                break
            # Every fault here passes, so a run that has got under way must outlast it.
            is_excused = code == -SIGKILL or (code == 3 and limit) or (is_early and run.faults)
            # It need not go back to a database, or a file of a backup, that it has done.
            if len(command.app.dbs) > 1 or (command.is_undo and command.words[1].is_dir()):
                is_excused = is_excused or (
                    code == 3 and set(run.faults) & {move_keys, *UNDO_CHANGES}
                )
            assert is_excused, f"keysweep gave up with exit {code}: {run.stdout}"
            command.write_more(dice)
            self._servers.settle()
            resume = ["--resume"]
            if self._plan and set(run.faults) & UNDO_CHANGES and self._servers.name != "cluster":
                self._write_plan(command, words)  # a plan does not outlast its server's restart
        assert len(faults) < planned, "no fault landed while keysweep was at work"

    def rush(self, command, dice):
        """Run it with no --rate, which would hide an overshoot, and write again what it deleted."""
        run = self._start(command, command.words)
        assert self._end(run) == 0, run.stdout
        command.app.create(dice, sorted(command.selected() - run.open()))
        self._servers.settle()

    def _start(self, command, words):
        run = Invocation(self._stack, self._servers, command, words)
        self._log("keysweep", *run.words)
        return run

    def _write_plan(self, command, words):
        before = command.app.contents()
        run = self._start(command, [*words, "--plan", self._plan, "--max-matches", 5000])
        assert run.wait() == 0, run.stderr
        after = command.app.contents()
        changed = [key for key in before | after if before.get(key) != after.get(key)]
        self._note(run, "wrong keys", dict.fromkeys(changed, "was changed by --plan"))

    def _outdate_plan(self, command, words, dice):
        """Keys of a new shape appear. They must stay until a plan has shown them."""
        command.unreviewed = set(command.app.new_keys(dice, b"session:ledger:", 150))
        command.app.create(dice, sorted(command.unreviewed))
        self._servers.settle()
        run = self._start(command, ["apply", self._plan])
        assert self._end(run) == 2, "\n".join(["an outdated plan was not refused", *self.broken])
        command.unreviewed = set()
        self._write_plan(command, words)

    def _strike(self, run, faults):
        while faults and run.is_at_work():
            fault, dice = faults[0]
            time.sleep(dice.uniform(0, 0.4))
            run.faults.append(fault)
            self._log(" ", fault.__name__)
            if fault(run, dice):
                self._record("landed", fault.__name__)
                del faults[0]
            else:
                self._log("  it came too late")
            self._servers.settle()

    def _end(self, run):
        try:
            code = run.wait()
        finally:
            self._log(f"exit {run.process.returncode}\n{run.stderr}{run.stdout}")
        self._servers.settle()
        for promise, evidence in judge(run).items():
            self._note(run, promise, evidence)
        return code

    def _note(self, run, promise, evidence):
        if not evidence:
            return
        examples = "; ".join(f"{key!r} {how}" for key, how in list(evidence.items())[:3])
        self.broken.append(f"{promise} in {run.words[0]} ({len(evidence)}): {examples}")
        self._log(self.broken[-1])
        if promise == "wrong keys":  # each counts once, however many invocations follow
            self._record(promise, len(evidence.keys() - self._wrong_keys))
            self._wrong_keys.update(evidence)
        else:
            self._record(promise, 1)

    def _log(self, *words):
        print(f"{time.monotonic() - self._started:5.1f} s", *words)  # noqa: T201


@pytest.mark.chaos
@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", seeds())
def test_the_promises_hold_through_random_faults(program, stack, tmp_path, request, seed):
    def record(name, value):
        request.node.user_properties.append((name, value))

    operation = OPERATIONS[seed % len(OPERATIONS)]
    record("operation", operation)
    # Each part has its own dice, so that the timing of one does not change what the next draws.
    dice, run_dice, undo_dice = (Random(f"{seed} {part}") for part in ("scene", "run", "undo"))
    has_dbs, has_goal = operation == "all-dbs", operation == "until-memory"
    weights = [CLUSTER_WEIGHTS.get(operation, 7), 2, 1]
    # A backlog counts as used memory, and a restart empties it.
    settings = ["repl-backlog-size 64kb"] * has_goal
    topology = dice.choices([Sharded, OneServer, RecordingSelection], weights)[0]
    servers = topology(stack, program, dice, *settings)
    network = Random(f"{seed} network").choice(NETWORKS)
    if network:
        servers.move_away(stack, *network)
    app = Application(servers, dbs=(0, 3, 7, 9) if has_dbs else (0,), has_documents=has_goal)
    app.fill(dice)
    servers.settle()
    command = dice.choice(COMMANDS[operation])(app, dice)
    servers.settle()
    saves = dice.random() < BACKUP_CHANCES.get(operation, 0.5)
    backup = tmp_path / ("undo" if has_dbs or command.words[0] == "enforce" else "undo.ksb")
    stops = dice.randint(1, 2) if operation == "resume" else 0
    is_inside = isinstance(command, InsideKeys)
    if is_inside or operation in (
        "until-memory",
        "all-dbs",
        "changing index",
        "rename",
        "enforce",
        "plan",
    ):
        stops = dice.choice([0, 0, 1])

    trial = Trial(stack, servers, record, tmp_path / "plan.toml" if operation == "plan" else None)
    if has_goal:
        trial.rush(command, Random(f"{seed} rush"))
    options = ["--backup", backup] * saves + ["--all-dbs"] * has_dbs
    own_faults = OWN_FAULTS.get(operation, ())
    trial.see_through(command, options, run_dice, stops=stops, own_faults=own_faults)
    if saves and not trial.broken:
        if dice.random() < 0.5:  # what the application has written since must stay
            command.write_more(dice)
            for primary in servers.primaries:
                app.set_ttls(dice, primary, share=0.1)
            servers.settle()
        undo = (RestoreEntries if is_inside else Restore)(command, backup)
        trial.see_through(undo, [], undo_dice, stops=min(stops, 1))
    if trial.broken:
        pytest.fail(
            "\n".join([*trial.broken, f"({operation}, {servers.name}, {network})"]), pytrace=False
        )
