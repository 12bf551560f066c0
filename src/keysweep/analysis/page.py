"""An audit as one self-contained HTML page."""

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

import jinja2

from keysweep import units
from keysweep.analysis import formatting
from keysweep.analysis.report import Audit, Finding, Growth, ShapeReport
from keysweep.errors import RefusedError
from keysweep.keys import folding

_SCRIPTS = ("elements", "view", "treemap", "table", "charts", "explore", "page")
_LARGEST_SHAPES = 5
_COMMAND = re.compile(r"`(keysweep [^`]*)`")  # within a finding's reason
_PLACEHOLDERS = {
    "<int>": "a number",
    "<id>": "any token, or one of many different words",
    "<hex>": "hexadecimal digits",
    "<uuid>": "a UUID",
    "<ip>": "an IP address",
    "<mac>": "a MAC address",
    "<email>": "an email address",
    "<date>": "a date",
    "<url>": "a URL",
    "<json>": "JSON text",
}


def audit_page(audit: Audit) -> str:
    """HTML that loads nothing, and runs no script but its own."""
    if audit.tree is None:
        raise RefusedError(
            "the audit was stopped before it reached the server; run it again for a page"
        )
    folder = files(__package__) / "templates"

    def read(name: str) -> str:
        return (folder / name).read_text("utf-8")

    script = "".join(read(f"{name}.js") for name in _SCRIPTS)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(read), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"formatting": formatting, "units": units, "commands_in": _COMMAND.split}
    leaves = audit.tree.leaves()
    shapes = "".join([leaf.shape for leaf in leaves] + [each.shape for each in audit.growth])
    return environment.get_template("page.html").render(
        audit=audit,
        servers=sorted(audit.servers, key=lambda s: (-s.fullness, -(s.used_bytes or 0))),
        largest=_largest(leaves, has_sizes=audit.has_sizes),
        first_findings=_first(audit.findings),
        placeholders={text: meaning for text, meaning in _PLACEHOLDERS.items() if text in shapes},
        has_estimates=audit.tree.keys_error or any(each.keys_error for each in audit.growth),
        style=read("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data={
            "tree": _node(audit.tree),
            "timeline": [vars(expiries) for expiries in audit.timeline],
            "changes": [_change(growth) for growth in audit.growth],
            "separator": audit.separator,
            "placeholders": _placeholder_regexes(),
            "hasSizes": audit.has_sizes,
            "isExact": not audit.tree.keys_error,
            "keysPerMeasured": audit.keys_per_measured,
        },
    )


def _placeholder_regexes() -> dict[str, str]:
    """For the filter. `<id>` depends on the separator, so the script has its own."""
    regexes = {kind: regex for kind, (regex, _) in folding.KINDS.items() if kind != folding.ID}
    regexes[folding.IP] += b"|" + regexes.pop(folding.IP6)  # both are shown as <ip>
    return {kind.decode(): regex.decode() for kind, regex in regexes.items()}


def _largest(leaves: list[ShapeReport], *, has_sizes: bool) -> list[dict[str, Any]]:
    """By memory, or by keys where memory is not known. The widths of the bars are in percent."""
    amount, permanent = ("memory", "noTtlMemory") if has_sizes else ("keys", "noTtlKeys")
    ranked = sorted(leaves, key=lambda leaf: (-leaf.memory_bytes, -leaf.keys))
    nodes = [_node(leaf) for leaf in ranked[:_LARGEST_SHAPES]]
    return [
        {
            "shape": node["shape"],
            "amount": node["cells"][amount],
            "permanent": node["cells"][permanent],
            "width": round(100 * node[amount] / (nodes[0][amount] or 1), 1),
            "permanent_width": round(100 * node[permanent] / (node[amount] or 1), 1),
        }
        for node in nodes
    ]


def _first(findings: tuple[Finding, ...]) -> list[Finding]:
    """The most costly; and if that has no command to run, also the first that has one."""
    if not findings or findings[0].command:
        return list(findings[:1])
    return [findings[0], *[finding for finding in findings if finding.command][:1]]


def _change(growth: Growth) -> dict[str, Any]:
    return {
        "shape": growth.shape,
        "state": formatting.state(growth),
        "keys": _with_margin(formatting.keys_change(growth)),
        "memory": _with_margin(formatting.memory_change(growth)),
    }


def _with_margin(figure: str) -> tuple[str, str]:
    """A cell of a table: its value, and a smaller text that may go on a line of its own."""
    value, sign, margin = figure.partition(" ±")
    return value, sign + margin


def _with_share(figure: str, part: int, whole: int) -> tuple[str, str]:
    return _with_margin(figure)[0], f" ({formatting.percent(part, whole)})"


def _node(shape: ShapeReport) -> dict[str, Any]:
    largest_bytes = shape.largest.memory_bytes if shape.largest else 0
    types = (formatting.shares(shape.types, shape.keys), formatting.field_ttls(shape))
    keys = formatting.count(shape.keys, shape.keys_error)
    memory = formatting.memory(shape.memory_bytes, shape.memory_error)
    # A sample that met no such key gives an estimate too.
    no_ttl_keys = formatting.count(shape.no_ttl, shape.keys_error)
    no_ttl_memory = formatting.memory(shape.no_ttl_bytes, shape.memory_error)
    return {
        "shape": shape.shape,
        "keys": shape.keys,
        "memory": shape.memory_bytes,
        "noTtlKeys": shape.no_ttl,
        "noTtlMemory": shape.no_ttl_bytes,
        "largest": largest_bytes,
        "largestName": shape.largest.name if shape.largest else "",
        "ttls": [*formatting.ttl_bins(shape).items(), ("none", shape.no_ttl)],
        "cells": {
            "keys": _with_margin(keys),
            "memory": _with_margin(memory),
            "noTtlKeys": _with_share(no_ttl_keys, shape.no_ttl, shape.keys),
            "noTtlMemory": _with_share(no_ttl_memory, shape.no_ttl_bytes, shape.memory_bytes),
            "types": ("; ".join(filter(None, types)), ""),
            "largest": (units.size(largest_bytes), ""),
        },
        "children": [_node(child) for child in shape.children],
    }
