"""How much a connection may do before its throttles start.

Reading a server's metrics costs more than a small delete does. So little work cannot fill a
replica's or a subscriber's buffer, and is no reason to wait for a fork to end.
Even among many keys, where the throttles start at once, a few changes wait for no fork or replica.
"""

SMALL_DATABASE_KEYS = 2500
_PAGE_KEYS = 10_000
_KEYS = 1000
_BYTES = 64 << 10
_SERVER_S = 0.01
_SECONDS = 0.5


class Allowance:
    def __init__(self, now: float) -> None:
        self._page_keys, self._keys, self._bytes = _PAGE_KEYS, _KEYS, _BYTES
        self._server_s = _SERVER_S
        self._changes, self._change_bytes = _KEYS, _BYTES
        self._ends_at = now + _SECONDS

    def is_left(self, now: float) -> bool:
        left = (self._page_keys, self._keys, self._bytes, self._server_s, self._ends_at - now)
        return min(left) > 0

    def send(self, keys: int, size: int, *, is_page: bool) -> None:
        self._bytes -= size
        if is_page:
            self._page_keys -= keys
        else:
            self._keys -= keys

    def change(self, keys: int, size: int) -> None:
        self._changes -= keys
        self._change_bytes -= size

    def forgo_changes(self) -> None:
        self._changes = 0

    @property
    def has_changes_left(self) -> bool:
        return self._changes > 0 and self._change_bytes > 0

    def leave_out(self, seconds: float) -> None:
        self._ends_at += seconds

    def spend(self, server_s: float) -> None:
        self._server_s -= server_s
