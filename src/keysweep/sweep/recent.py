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

    def fresh(self, names: list[bytes]) -> list[bytes]:
        if len(self._newer) > self._most or self._size > self._most * _BYTES_PER_NAME:
            self._older, self._newer, self._size = self._newer, set(), 0
        newer, older = self._newer, self._older
        if not (newer.isdisjoint(names) and older.isdisjoint(names)):
            names = [name for name in names if name not in newer and name not in older]
        before = len(newer)
        newer.update(names)
        self._size += sum(map(len, names))
        return names if len(newer) - before == len(names) else list(dict.fromkeys(names))
