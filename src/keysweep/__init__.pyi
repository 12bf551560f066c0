from .auditing.audit import audit
from .auditing.check import check
from .auditing.page import audit_page
from .auditing.report import Audit, Finding, ShapeReport, Verdict
from .errors import FailedError, IncompleteError, KeysweepError, RefusedError
from .guarding.guard import guard
from .guarding.report import AclChange, GuardNode, GuardResult, GuardUser
from .keys.selection import Selection
from .pace.settings import Pace
from .server.address import Address
from .server.target import Login, Sentinel, Target, Tls
from .sweep.events import Hooks, NodeReport, Preview, Progress, Result
from .sweep.verbs.delete import delete
from .sweep.verbs.expire import expire, persist
from .sweep.verbs.flush import flush
from .sweep.verbs.members import delete_members, members
from .sweep.verbs.restore import restore
from .sweep.verbs.scan import Scan, scan

__all__ = [
    "AclChange",
    "Address",
    "Audit",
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
    "Scan",
    "Selection",
    "Sentinel",
    "ShapeReport",
    "Target",
    "Tls",
    "Verdict",
    "audit",
    "audit_page",
    "check",
    "delete",
    "delete_members",
    "expire",
    "flush",
    "guard",
    "members",
    "persist",
    "restore",
    "scan",
]
