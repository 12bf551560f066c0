"""A model of Redis's hash table and its SCAN, after dict.c and kvstore.c."""

import hashlib
from collections import defaultdict


def _reversed(number):
    return int(f"{number:064b}"[::-1], 2)


def _next(cursor, mask):
    return _reversed((_reversed(cursor | ~mask % 2**64) + 1) % 2**64)


def _hash(key):
    return int.from_bytes(hashlib.sha1(key).digest()[:8])


class Table:
    """While it is being resized there are two tables, and each key is in one of them."""

    def __init__(self, bits):
        self.tables = [(2**bits - 1, defaultdict(list))]

    def __bool__(self):
        return any(any(buckets.values()) for _, buckets in self.tables)

    def add(self, key):
        mask, buckets = self.tables[-1]
        buckets[_hash(key) & mask].append(key)

    def remove(self, key):
        for mask, buckets in self.tables:
            if key in (bucket := buckets[_hash(key) & mask]):
                bucket.remove(key)

    def resize(self, bits):
        self.rehash(2**64)
        if 2**bits - 1 != self.tables[0][0]:
            self.tables.append((2**bits - 1, defaultdict(list)))

    def rehash(self, count):
        if len(self.tables) == 2:
            old = self.tables[0][1]
            for at in sorted(old)[:count]:
                for key in old.pop(at):
                    self.add(key)
            if not old:
                del self.tables[0]

    def step(self, cursor):
        (small_mask, small), *larger = sorted(self.tables, key=lambda table: table[0])
        keys = list(small.get(cursor & small_mask, ()))
        if not larger:
            return _next(cursor, small_mask), keys
        ((mask, large),) = larger
        while True:
            keys += large.get(cursor & mask, ())
            cursor = _next(cursor, mask)
            if not cursor & (small_mask ^ mask):
                return cursor, keys


class TablePerSlot:
    """The slot is in the cursor's low 14 bits, and empty slots are passed over."""

    def __init__(self, slots, bits):
        self.by_slot = {slot: Table(bits) for slot in sorted(slots)}

    def table_of(self, key):
        tables = list(self.by_slot.values())
        return tables[min(_hash(key) >> 60, len(tables) - 1)]  # the last holds the most

    def add(self, key):
        self.table_of(key).add(key)

    def remove(self, key):
        self.table_of(key).remove(key)

    def resize(self, bits):
        for table in self.by_slot.values():
            table.resize(bits)

    def rehash(self, count):
        for table in self.by_slot.values():
            table.rehash(count)

    def step(self, cursor):
        inside, slot = divmod(cursor, 2**14)
        inside, keys = self.by_slot[slot].step(inside) if slot in self.by_slot else (0, [])
        if not inside:
            slot = next((s for s, table in self.by_slot.items() if s > slot and table), 0)
        return inside << 14 | slot, keys


def scan(table, cursor, count):
    keys = []
    for _ in range(10 * count):
        cursor, found = table.step(cursor)
        keys += found
        if not cursor or len(keys) >= count:
            break
    return [b"%d" % cursor, keys]
