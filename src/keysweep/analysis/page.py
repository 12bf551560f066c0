"""An audit as one self-contained HTML page."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import jinja2

from keysweep.analysis import formatting
from keysweep.analysis.report import Audit, ShapeReport
from keysweep.errors import RefusedError
from keysweep.keys import units

_SCRIPTS = ("elements.js", "treemap.js", "table.js", "charts.js", "page.js")


def audit_page(audit: Audit) -> str:
    """HTML that loads nothing, and runs no script but its own."""
    if audit.tree is None:
        raise RefusedError("the audit was stopped before it read any key; run it again for a page")
    folder = files(__package__) / "templates"
    script = "".join((folder / name).read_text("utf-8") for name in _SCRIPTS)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        audit=audit,
        formatting=formatting,
        style=(folder / "page.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data={
            "tree": _node(audit.tree, has_sizes=audit.has_sizes),
            "timeline": [vars(expiries) for expiries in audit.timeline],
            "hasSizes": audit.has_sizes,
            "keysPerMeasured": audit.keys_per_measured,
        },
    )


def _node(shape: ShapeReport, *, has_sizes: bool) -> dict[str, Any]:
    largest = shape.largest if has_sizes else None
    return {
        "shape": shape.shape,
        "keys": shape.keys,
        "memory": shape.memory_bytes,
        "noTtl": shape.no_ttl / (shape.keys or 1),
        "largest": largest.memory_bytes if largest else 0,
        "ttls": [*formatting.ttl_bins(shape).items(), ("none", shape.no_ttl)],
        "text": {
            "keys": formatting.count(shape.keys, shape.keys_error),
            "memory": formatting.memory(shape.memory_bytes, shape.memory_error)
            if has_sizes
            else "?",
            "noTtl": formatting.no_ttl(shape),
            "types": formatting.shares(shape.types, shape.keys),
            "largest": units.size(largest.memory_bytes) if largest else "?",
            "largestName": largest.name if largest else "",
        },
        "children": [_node(child, has_sizes=has_sizes) for child in shape.children],
    }
