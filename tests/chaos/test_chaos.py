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
from chaos_commands import Delete, DeleteIndexed, Expire, Restore
from chaos_faults import draw_faults
from chaos_judge import judge
from chaos_process import Invocation
from chaos_servers import OneServer, RecordingSelection, Sharded, patiently

OPERATIONS = ["delete", "backup", "expire", "index", "resume"]
COMMANDS = {
    "delete": [Delete],
    "backup": [Delete],
    "expire": [Expire],
    "index": [DeleteIndexed],
    "resume": [Delete, Delete, Expire, DeleteIndexed],
}
RATE = 70  # keys a second: a run lasts for several faults
NETWORKS = [None, (0.002, 0), (0.005, 0.005), (0.03, 0.001), (0.03, 0.02)]  # round trip, jitter


def seeds():
    if chosen := os.environ.get("CHAOS_SEED"):
        return [int(seed) for seed in chosen.split(",")]
    return range(int(os.environ.get("CHAOS_SEEDS", 20)))


class Trial:
    def __init__(self, stack, servers, record):
        self._stack, self._servers, self._record = stack, servers, record
        self._started = time.monotonic()
        self._wrong_keys = set()
        self.broken = []

    def see_through(self, command, options, dice, *, stops):
        """Run the command under faults, and resume it until it exits 0."""
        faults = [(fault, Random(dice.random())) for fault in draw_faults(self._servers, dice)]
        planned = len(faults)
        limits = [
            dice.choice([["--max-keys", dice.randint(60, 160)], ["--max-time", "2s"]])
            for _ in range(stops)
        ]
        if command.scans and self._servers.replicas and dice.random() < 0.2:
            options = [*options, "--scan-on", "replica"]
        resume = dice.choice([[], ["--resume"]])
        for number in count():
            if number == 0 or command.wraps_round:
                command.app.created.clear()
                command.app.given_ttl.clear()
            limit = limits.pop() if limits else []
            pace = ["--rate", RATE] if faults or limit else []
            run = Invocation(self._stack, self._servers, command, options + resume + pace + limit)
            self._log("keysweep", *run.words)
            is_early = number > 0 and dice.random() < 0.2  # a fault may hit its start or preview
            if not is_early:
                patiently(run.has_begun)
            self._strike(run, faults)
            if (code := self._end(run)) == 0:
                break
            # Every fault here passes, so a run that has got under way must outlast it.
            is_excused = code == -SIGKILL or (code == 3 and limit) or (is_early and run.faults)
            assert is_excused, f"keysweep gave up with exit {code}: {run.stdout}"
            command.write_more(dice)
            self._servers.settle()
            resume = ["--resume"]
        assert len(faults) < planned, "no fault landed while keysweep was at work"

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
            examples = "; ".join(f"{key!r} {how}" for key, how in list(evidence.items())[:3])
            self.broken.append(f"{promise} in {run.words[0]} ({len(evidence)}): {examples}")
            self._log(self.broken[-1])
            if promise == "wrong keys":  # each counts once, however many invocations follow
                self._record(promise, len(evidence.keys() - self._wrong_keys))
                self._wrong_keys.update(evidence)
            else:
                self._record(promise, 1)
        return code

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
    servers = dice.choices([Sharded, OneServer, RecordingSelection], [7, 2, 1])[0](
        stack, program, dice
    )
    network = Random(f"{seed} network").choice(NETWORKS)
    if network:
        servers.move_away(stack, *network)
    app = Application(servers)
    app.fill(dice)
    command = dice.choice(COMMANDS[operation])(app, dice)
    servers.settle()
    saves = dice.random() < {"delete": 0, "resume": 0.5, "index": 0.8}.get(operation, 1)
    backup = tmp_path / "undo.ksb"
    stops = dice.randint(1, 2) if operation == "resume" else 0

    trial = Trial(stack, servers, record)
    trial.see_through(command, ["--backup", backup] * saves, run_dice, stops=stops)
    if saves and not trial.broken:
        if dice.random() < 0.5:  # what the application has written since must stay
            command.write_more(dice)
            for primary in servers.primaries:
                app.set_ttls(dice, primary, share=0.1)
            servers.settle()
        trial.see_through(Restore(command, backup), [], undo_dice, stops=min(stops, 1))
    if trial.broken:
        pytest.fail(
            "\n".join([*trial.broken, f"({operation}, {servers.name}, {network})"]), pytrace=False
        )
