"""Bulk work on the keys of a live Redis or Valkey, while no other client notices."""

from keysweep.errors import FailedError, IncompleteError, KeysweepError, RefusedError
from keysweep.keys.selection import Selection
from keysweep.pace.settings import Pace
from keysweep.server.address import Address
from keysweep.server.target import Login, Sentinel, Target, Tls
from keysweep.sweep.change import Hooks
from keysweep.sweep.delete import delete
from keysweep.sweep.events import NodeReport, Progress, Result
from keysweep.sweep.preview import Preview
from keysweep.sweep.scan import Scan, scan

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
    "scan",
]
