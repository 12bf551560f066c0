"""`dataclasses.replace` for the engine's own values, which need no checks.

The real one goes through every field and `__init__`, and took a tenth of a small call's time.
"""

from typing import TYPE_CHECKING

__all__ = ["replace"]

if TYPE_CHECKING:
    from dataclasses import replace
else:

    def replace(value, /, **changes):
        copy = object.__new__(type(value))
        copy.__dict__.update(value.__dict__, **changes)
        return copy
