"""One file for each command: its options, its wording, its actions and its public call.

The first line of each file is that command's summary in `keysweep --help`.
"""

import pkgutil
from importlib import import_module

from keysweep.sweep.operation import OPERATIONS, Operation


def all_operations() -> dict[str, type[Operation]]:
    """By name, for a plan or a record that holds one."""
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return OPERATIONS
