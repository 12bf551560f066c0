"""Bulk work on the keys of a live Redis or Valkey, while no other client notices."""

from keysweep.errors import FailedError, IncompleteError, KeysweepError, RefusedError
from keysweep.keys.selection import Selection
from keysweep.pace.settings import Pace
from keysweep.server.address import Address
from keysweep.server.target import Login, Sentinel, Target, Tls
from keysweep.sweep.events import Hooks, NodeReport, Preview, Progress, Result
from keysweep.sweep.verbs.delete import delete
from keysweep.sweep.verbs.expire import expire, persist
from keysweep.sweep.verbs.flush import flush
from keysweep.sweep.verbs.members import delete_members, members
from keysweep.sweep.verbs.restore import restore
from keysweep.sweep.verbs.scan import Scan, scan

__all__ = [
    "Address",
    "FailedError",
    "Hooks",
    "IncompleteError",
    "KeysweepError",
    "Login",
    "NodeReport",
    "Pace",
    "Preview",
    "Progress",
    "RefusedError",
    "Result",
    "Scan",
    "Selection",
    "Sentinel",
    "Target",
    "Tls",
    "delete",
    "delete_members",
    "expire",
    "flush",
    "members",
    "persist",
    "restore",
    "scan",
]
