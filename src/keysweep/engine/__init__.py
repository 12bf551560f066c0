"""Runs a job on every primary until it is complete. Start with run.py.

| file | what it owns |
|---|---|
| run.py | the life of a run |
| job.py, control.py, steering.py | what to do; when to stop; what the user has asked meanwhile |
| coordinator.py | the topology snapshots, and which shard workers run |
| shard.py | a shard's states, and the test of completeness. Pure |
| loop.py | the one thread that serves all workers |
| worker.py, shard_connections.py | when one shard sends, reads, pauses and stops; its connections |
| pipeline.py | one shard's keys, from pages to counts. Pure |
| cursor.py, backlog.py | where the scan stands; the keys that wait for each action. Pure |
| routing.py | keys to commands, and errors back to keys |
| connection.py, throttle.py | the size and time of the next batch; when to pause |
| counting.py, reporting.py, events.py | counts, progress and the result |
| deployment.py | the connected servers, which the runs of one command share |
"""
