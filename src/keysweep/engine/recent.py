"""Within one walk SCAN repeats only names just behind its cursor, so a window of them is enough."""

_WINDOW_NAMES = 30_000  # shared out among the nodes
_LEAST_NAMES = 4000
_BYTES_PER_NAME = 256  # longer names get a shorter window


class Recent:
    def __init__(self, nodes: int) -> None:
        self._most = max(_LEAST_NAMES, _WINDOW_NAMES // nodes)
        self._newer: set[bytes] = set()
        self._older: set[bytes] = set()
        self._size = 0
        self.page_bytes = 0  # of the names that were last let through

    def fresh(self, names: list[bytes]) -> list[bytes]:
        if len(self._newer) > self._most or self._size > self._most * _BYTES_PER_NAME:
            self._older, self._newer, self._size = self._newer, set(), 0
        newer, older, page = self._newer, self._older, set(names)
        if len(page) < len(names) or not (newer.isdisjoint(page) and older.isdisjoint(page)):
            names = [n for n in dict.fromkeys(names) if n not in newer and n not in older]
        newer.update(page)
        self.page_bytes = len(b"".join(names))
        self._size += self.page_bytes
        return names
