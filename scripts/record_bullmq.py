"""Runs the real BullMQ, and writes what it leaves to tests/manual/bullmq.json. It needs npm.

    .venv/bin/python scripts/record_bullmq.py "$(scripts/get-server redis-server=6.2)"

Give it Redis 6.2, whose dumps every tested server loads. The file also says which keys BullMQ's own
`clean` removes, for the manual's recipe to be compared with.
"""

import json
import subprocess
import sys
import tempfile
import time
from base64 import b64encode
from pathlib import Path

from keysweep.client.throwaway import Throwaway

_BULLMQ = "bullmq@5.81.6"
_START = """
import { FlowProducer, Queue, Worker } from "bullmq";
const options = { connection: { host: "127.0.0.1", port: Number(process.argv[1]) } };
const queue = new Queue("mail", options), day = 86400e3, now = Date.now;
"""
_WORK = """
const flows = new FlowProducer(options);
for (const daysAgo of [10, 1]) {
  Date.now = () => now() - daysAgo * day;
  await queue.addBulk(["logs", "logs", "quiet", "fails"].map((name) => ({ name })));
  await queue.add("logs", {}, { jobId: `welcome-${daysAgo}` });
  const children = [{ name: "quiet", queueName: "mail" }];
  await flows.add({ name: "logs", queueName: "mail", children });
  const worker = new Worker("mail", async (job) => {
    if (job.name !== "quiet") await job.log("sending");
    if (job.name === "fails") throw new Error("no such address");
  }, options);
  const isBusy = () => queue.getJobCountByTypes("waiting", "active", "waiting-children");
  while (await isBusy()) await new Promise((wake) => setTimeout(wake, 50));
  await worker.close();
}
await queue.add("waiting", {});
"""
_CLEAN = 'await queue.clean(7 * day, 0, "completed");'

with Throwaway(sys.argv[1]) as server, tempfile.TemporaryDirectory() as folder:

    def node(code: str) -> list[bytes]:
        """Returns the keys that the server then holds."""
        command = ["node", "--input-type=module", "-e", f"{_START}{code}process.exit(0);"]
        subprocess.run([*command, str(server.port)], cwd=folder, check=True)
        return sorted(server.call("KEYS", "*"))

    subprocess.run(["npm", "install", "--prefix", folder, "--ignore-scripts", _BULLMQ], check=True)
    dumps = {key.decode(): b64encode(server.call("DUMP", key)).decode() for key in node(_WORK)}
    cleaned = sorted(dumps.keys() - set(map(bytes.decode, node(_CLEAN))))

recorded = {"library": _BULLMQ, "at": int(time.time()), "cleaned": cleaned, "dumps": dumps}
path = Path(__file__).parents[1] / "tests" / "manual" / "bullmq.json"
path.write_text(json.dumps(recorded, indent=1) + "\n")
