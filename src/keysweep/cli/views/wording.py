"""How a command that changes keys is named in the preview, the question and the summary."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Wording:
    label: str  # in the preview, before the selection: "Expire"
    action: str  # before a number of keys: "set a TTL of 8h on"
    done: str  # in the progress line and the summary: "changed"
    undo: str | None  # the preview's line on how to undo it
    unit: str = "key"
