"""Bulk work on the keys of a live Redis or Valkey, while no other client notices.

The public names are listed in __init__.pyi. Each is imported when it is first used, so that
`keysweep.app` and `keysweep --help` do not load the engine.
"""

# redis-py needs it, and it can no longer be imported once an atexit function is running.
import concurrent.futures.thread  # noqa: F401

import lazy_loader

__version__ = "0.3.0.dev0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
