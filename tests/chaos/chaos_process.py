"""One invocation of keysweep, as a process that a fault can hold still."""

import json
import tempfile
import time
from contextlib import contextmanager

from chaos_servers import freeze, thaw

from rig import spawn

STALL_S = 120


class Invocation:
    def __init__(self, stack, servers, command, words):
        self.servers, self.command, self.app = servers, command, command.app
        self.words = [*words, *servers.target, "--yes", "--json"]
        self.left_at_start, self.open_at_start = self.left(), self.open()
        self.faults = []  # all that were tried, landed or not
        self._outputs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(2)]  # noqa: SIM115
        self.process = spawn(stack, *self.words, stdout=self._outputs[0], stderr=self._outputs[1])

    def left(self):
        return self.command.left(self.app.ttls())

    def open(self):
        return self.command.open(self.app.ttls())

    def has_begun(self):
        return self.process.poll() is not None or self.left() != self.left_at_start

    def is_at_work(self):
        return self.process.poll() is None and bool(self.left())

    @contextmanager
    def held(self):
        """Hold keysweep still, and say whether it has work left.

        If it has, its test for completeness is yet to come, so whatever is done to the servers
        inside this block is its duty to notice. A fault that came a moment after that test could
        undo changes through no fault of keysweep's.
        """
        try:
            yield freeze(self.process) and bool(self.left())
        finally:
            thaw(self.process)

    def wait(self):
        code = self.process.wait(STALL_S)
        self.let_commands_arrive()
        return code

    def let_commands_arrive(self):
        """What a run had sent before it was killed or held is still on its way."""
        time.sleep(5 * self.servers.delay_s)

    @property
    def stdout(self):
        self._outputs[0].seek(0)
        return self._outputs[0].read()

    @property
    def stderr(self):
        self._outputs[1].seek(0)
        return self._outputs[1].read()

    @property
    def result(self):
        return json.loads(self.stdout)
