from . import aio
from .acl.report import AclChange, GuardNode, GuardResult, GuardUser
from .analysis.page import audit_page
from .analysis.report import Audit, Finding, RuleReport, ShapeReport, Verdict
from .client.address import Address
from .client.target import Login, Sentinel, Target, Tls
from .engine.control import Steering
from .engine.events import NodeReport, Progress, Result
from .errors import FailedError, IncompleteError, KeysweepError, RefusedError
from .keys.glob import escape
from .keys.selection import Selection
from .operations.apply import apply
from .operations.audit import audit
from .operations.backup import backup
from .operations.check import check
from .operations.delete import delete
from .operations.enforce import enforce
from .operations.expire import expire
from .operations.flush import flush
from .operations.guard import guard
from .operations.members import delete_members, members
from .operations.persist import persist
from .operations.rename import rename
from .operations.restore import BackupListing, BackupSummary, list_backup, restore
from .operations.scan import Scan, scan
from .operations.trim import trim
from .pace.settings import Pace
from .preview.estimate import Preview
from .sweep.spec import Hooks

__version__: str

__all__ = [
    "AclChange",
    "Address",
    "Audit",
    "BackupListing",
    "BackupSummary",
    "FailedError",
    "Finding",
    "GuardNode",
    "GuardResult",
    "GuardUser",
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
    "RuleReport",
    "Scan",
    "Selection",
    "Sentinel",
    "ShapeReport",
    "Steering",
    "Target",
    "Tls",
    "Verdict",
    "aio",
    "apply",
    "audit",
    "audit_page",
    "backup",
    "check",
    "delete",
    "delete_members",
    "enforce",
    "escape",
    "expire",
    "flush",
    "guard",
    "list_backup",
    "members",
    "persist",
    "rename",
    "restore",
    "scan",
    "trim",
]
