"""An audit as one self-contained HTML page."""

import base64
import hashlib
import os
import re
from importlib.resources import files
from typing import Any
from urllib.parse import quote

import jinja2

from keysweep import units
from keysweep.analysis import formatting
from keysweep.analysis.report import Audit, Growth, ShapeReport
from keysweep.errors import RefusedError
from keysweep.keys.folding import MAX_SEGMENTS
from keysweep.spec import options as opt
from keysweep.text import unshow

_SCRIPTS = ("elements", "view", "patterns", "treemap", "table", "charts", "explore", "page")
_LARGEST_PREFIXES = 5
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
    if audit.parts:
        return index_page(audit, [""] * len(audit.parts))
    return report_page(audit, f"Commands leave out the server: add {opt.URL.flag} and its URL.")


def index_page(audit: Audit, pages: list[str]) -> str:
    """Several databases, the largest first. `pages` names the page of each, if it has one."""
    rows = sorted(
        zip(audit.parts, map(_link, pages), strict=True),
        key=lambda row: (-row[0].tree.memory_bytes, -row[0].tree.keys) if row[0].tree else (1, 0),
    )
    taken_at = min(filter(None, (part.taken_at for part in audit.parts)), default="")
    return _render("index.html", audit=audit, rows=rows, taken_at=taken_at, script="")


def report_page(audit: Audit, left_out: str, index: str = "") -> str:
    """`left_out` says what the commands lack. `index` names the page of all databases."""
    if audit.tree is None:
        raise RefusedError(
            "the audit was stopped before it reached the server; run it again for a page"
        )
    shapes = "".join([leaf.shape for leaf in audit.tree.leaves()] + [g.shape for g in audit.growth])
    return _render(
        "page.html",
        audit=audit,
        taken_at=audit.taken_at,
        left_out=left_out,
        index=_link(index),
        servers=sorted(audit.servers, key=lambda s: (-s.fullness, -(s.used_bytes or 0))),
        largest=_largest(audit.tree, has_sizes=audit.has_sizes),
        placeholders={text: meaning for text, meaning in _PLACEHOLDERS.items() if text in shapes},
        has_estimates=audit.tree.keys_error or any(each.keys_error for each in audit.growth),
        script="".join(_read(f"{name}.js") for name in _SCRIPTS),
        data={
            "tree": _node(audit.tree),
            "takenAt": audit.taken_at,
            "timeline": [vars(expiries) for expiries in audit.timeline],
            "changes": list(map(_change, audit.growth_tree.children if audit.growth_tree else ())),
            "separator": _bytes(audit.separator),
            "maxSegments": MAX_SEGMENTS,
            "hasSizes": audit.has_sizes,
            "isExact": not audit.tree.keys_error,
            "keysPerMeasured": audit.keys_per_measured,
        },
    )


def _read(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text("utf-8")


def _render(template: str, *, script: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.globals |= {"formatting": formatting, "units": units, "commands_in": _COMMAND.split}
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = environment.get_template(template)
    return page.render(values, style=_read("page.css"), script=script, script_hash=digest)


def _link(file: str) -> str:
    return quote(os.fsencode(file))


def _bytes(shown: str) -> str:
    """A character for each byte, since patterns match bytes."""
    return unshow(shown).decode("latin-1")


def _largest(tree: ShapeReport, *, has_sizes: bool) -> list[dict[str, Any]]:
    """By memory, or by keys where memory is not known. The widths of the bars are in percent."""
    amount, permanent = ("memory", "noTtlMemory") if has_sizes else ("keys", "noTtlKeys")
    nodes = [_node(prefix) for prefix in formatting.prefixes(tree)[:_LARGEST_PREFIXES]]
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


def _change(growth: Growth) -> dict[str, Any]:
    return {
        "shape": growth.shape,
        "state": formatting.state(growth),
        "keys": _with_margin(formatting.keys_change(growth)),
        "memory": _with_margin(formatting.memory_change(growth)),
        "children": [_change(child) for child in growth.children],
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
        "bytes": _bytes(shape.shape),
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
