"""The application: it writes the keys, remembers what it wrote, and reads what the servers hold.

It never writes while a fault could lose the write. So its memory is what every key would be if
keysweep had not run, and what every key must be after an undo.
"""

import time
from collections import Counter, defaultdict
from itertools import chain, count
from typing import NamedTuple

from chaos_servers import patiently

SESSIONS = 480
DAY_MS = 86_400_000
NO_TTL = -1
# Most keys share a few slots, so that a slot move carries many.
TAGS = [b"{%d}" % number for number in range(16)]
INDEX = b"index:" + TAGS[0]
KEPT = b"session:keep:"
# A hash with one big field among small ones, which a sample of its fields misjudges.
DOCUMENT, DOCUMENT_BYTES = b"document", 50_000
LOOK_ALIKES = [b"session", b"sessions:1", b"Session:1", b" session:1", b"user:1 session:1", b"\xff"]

# The scripts declare no keys, and name one in each call: every server allows that across slots.
_WRITE = f"""
    local written = {{}}
    for i = 2, #ARGV, 5 do
      local key, db, kind, value, expiry = unpack(ARGV, i, i + 4)
      redis.call('SELECT', db)
      if ARGV[1] == 'create' then redis.call('DEL', key) end
      if ARGV[1] == 'create' or redis.call('EXISTS', key) == 1 then
        if kind == 'string' then redis.call('SET', key, value, 'KEEPTTL') end
        if kind == 'hash' or kind == 'document' then redis.call('HSET', key, 'field', value) end
        if kind == 'document' and ARGV[1] == 'create' then
          for n = 1, 148 do redis.call('HSET', key, n, n) end
          redis.call('HSET', key, 'body', string.rep('x', {DOCUMENT_BYTES}))
        end
        if kind == 'list' then redis.call('LPUSH', key, value) redis.call('LTRIM', key, 0, 0) end
        if expiry ~= '-1' then redis.call('PEXPIREAT', key, expiry) end
        written[#written + 1] = key
      end
    end
    return written"""
_TTLS = """
    local rows = {}
    for _, db in ipairs(ARGV) do
      redis.call('SELECT', db)
      for _, key in ipairs(redis.call('KEYS', '*')) do
        rows[#rows + 1] = {key, tonumber(db), redis.call('PTTL', key)}
      end
    end
    return rows"""
_READ = """
    local function now()
      local time = redis.call('TIME')
      return time[1] * 1000 + math.floor(time[2] / 1000)
    end
    local function expiry(key)
      if ARGV[1] == '1' then return redis.call('PEXPIRETIME', key) end
      local before, ttl
      repeat before, ttl = now(), redis.call('PTTL', key) until before == now()
      return ttl < 0 and ttl or before + ttl
    end
    local read = {
      string = function(key) return {redis.call('GET', key)} end,
      hash = function(key) return redis.call('HVALS', key) end,
      document = function(key) return {redis.call('HGET', key, 'field')} end,
      list = function(key) return redis.call('LRANGE', key, 0, -1) end,
      set = function(key) return redis.call('SMEMBERS', key) end,
      zset = function(key) return redis.call('ZRANGE', key, 0, -1, 'WITHSCORES') end,
      stream = function(key)
        local ids = redis.call('XRANGE', key, '-', '+')
        for i = 1, #ids do ids[i] = ids[i][1] end
        return ids
      end,
    }
    local rows = {}
    for i = 3, #ARGV do
      redis.call('SELECT', ARGV[i])
      for _, key in ipairs(redis.call('KEYS', '*')) do
        local kind = redis.call('TYPE', key).ok
        if kind == 'hash' and redis.call('HLEN', key) == 150
          and redis.call('HSTRLEN', key, 'body') == tonumber(ARGV[2]) then kind = 'document' end
        rows[#rows + 1] = {key, tonumber(ARGV[i]), kind, read[kind](key), expiry(key)}
      end
    end
    return rows"""


class Entry(NamedTuple):
    type: bytes
    value: list | dict  # an index has a dict: each member's score, or None in a set
    expiry_ms: int


def _entry(kind, value, expiry_ms):
    if kind == b"zset":
        value = dict(zip(value[::2], map(float, value[1::2]), strict=True))
    return Entry(kind, dict.fromkeys(value) if kind == b"set" else value, expiry_ms)


def _is_temporary(key, ttl_ms):
    """What a restore that was cut off has left of a big value, and which soon expires."""
    return b":keysweep-tmp:" in key and 0 <= ttl_ms <= 61_000


def stray(key, db):
    return b"db %d: %b" % (db, key)


def _days_away(dice, days):
    return int(time.time() * 1000) + days * DAY_MS + dice.randrange(DAY_MS)


def _value(dice, kind):
    if dice.random() < 0.01 and kind != DOCUMENT:  # a backup takes it in pieces
        return [dice.randbytes(8) * 20_000]
    return [dice.randbytes(dice.choice([8, 8, 8, 300, 900]))]


class Application:
    def __init__(self, servers, *, dbs=(0,), has_documents=False):
        """A key's name is used in one of `dbs` only."""
        self.servers, self.dbs = servers, dbs
        self.written = {}
        self.db_of = {INDEX: 0}
        self.moved_from = {}
        self.unindexed = set()  # the keys that it has taken out of the index
        self.created = set()  # these two hold what it did since someone last cleared them
        self.given_ttl = set()
        self.drift_ms = Counter()  # how far MIGRATE may have shifted each key's expiry time
        self.memory_after_moves = defaultdict(list)  # of each node, when slots had left its shard
        self._kinds = [DOCUMENT] if has_documents else [b"string", b"string", b"hash", b"list"]
        self._numbers = count()

    def fill(self, dice):
        self.create(dice, self.new_keys(dice, b"session:", SESSIONS))
        self.create(dice, self.new_keys(dice, KEPT, 30))
        self.create(dice, [*self.new_keys(dice, b"user:", 120), *LOOK_ALIKES])

    def new_keys(self, dice, prefix, how_many):
        tags = dice.choices([*TAGS, b"", b"", b"a b", b"\xfe\n"], k=how_many)
        return [b"%b%b:%d" % (prefix, tag, next(self._numbers)) for tag in tags]

    def create(self, dice, keys):
        if len(self.dbs) > 1:  # the first is soon done, and the last starts empty
            dbs = dice.choices(self.dbs, [1, *[5] * (len(self.dbs) - 2), 0], k=len(keys))
        else:
            dbs = self.dbs * len(keys)
        self.db_of = dict(zip(keys, dbs, strict=True)) | self.db_of
        for node, own in self.servers.by_primary(keys).items():
            entries = {
                key: Entry(
                    kind := dice.choice(self._kinds),
                    _value(dice, kind),
                    _days_away(dice, 2) if dice.random() < 0.25 else NO_TTL,
                )
                for key in own
            }
            self._write(node, "create", {k: (e.type, *e.value, e[2]) for k, e in entries.items()})
            self.written |= entries
        self.created.update(keys)

    def overwrite(self, dice, node, share):
        """Only keys that still exist, so the last value written is the one that gets deleted."""
        keys = self._some_sessions(dice, node, share)
        rows = {k: (kind := self.written[k].type, *_value(dice, kind), NO_TTL) for k in keys}
        for key in self._write(node, "update", rows):
            self.written[key] = self.written[key]._replace(value=[rows[key][1]])

    def set_ttls(self, dice, node, share):
        keys = self._some_sessions(dice, node, share)
        rows = {key: ("", "", _days_away(dice, 20)) for key in keys}
        for key in self._write(node, "update", rows):
            self.written[key] = self.written[key]._replace(expiry_ms=rows[key][2])
            self.given_ttl.add(key)

    def start_index(self, dice, members):
        expiry_ms = dice.choice([NO_TTL, _days_away(dice, 5)])
        self.written[INDEX] = Entry(dice.choice([b"set", b"zset"]), {}, expiry_ms)
        self.add_to_index(dice, members)

    def add_to_index(self, dice, members):
        index = self.written[INDEX]
        node = self._index_node()
        if index.type == b"zset":
            scores = {member: dice.uniform(-1e12, 1e12) for member in members}
            words = ["ZADD", INDEX, *chain(*((repr(s), m) for m, s in scores.items()))]
        else:
            scores, words = dict.fromkeys(members), ["SADD", INDEX, *members]
        patiently(lambda: node.call(*words))
        if index.expiry_ms != NO_TTL:
            patiently(lambda: node.call("PEXPIREAT", INDEX, index.expiry_ms))
        index.value.update(scores)

    def take_out_of_index(self, dice, keys):
        """As when a job is queued again: the member goes, and then the key is used."""
        index, node = self.written[INDEX], self._index_node()
        patiently(lambda: node.call("ZREM" if index.type == b"zset" else "SREM", INDEX, *keys))
        for key in keys:
            del index.value[key]
        self.unindexed.update(keys)
        self.create(dice, keys)

    def move(self, keys, db):
        """Each key moves once at most."""
        for key in keys:
            if key not in self.moved_from and self.db_of[key] != db:
                with self.servers.primaries[0].talking() as ask:
                    ask("SELECT", self.db_of[key])
                    if ask("MOVE", key, db) == 1:
                        self.moved_from[key], self.db_of[key] = self.db_of[key], db

    def ttls(self, nodes=None):
        """Every key's PTTL: much cheaper than `contents`, and enough to tell progress."""
        rows = self._rows(nodes or self.servers.primaries, _TTLS, *self.dbs)
        return {key: ttl_ms for key, ttl_ms in self._named(rows) if not _is_temporary(key, ttl_ms)}

    def contents(self):
        primaries = self.servers.primaries
        has_pexpiretime = int(primaries[0].version >= (7,))
        rows = self._named(self._rows(primaries, _READ, has_pexpiretime, DOCUMENT_BYTES, *self.dbs))
        now_ms = time.time() * 1000
        return {k: _entry(*rest) for k, *rest in rows if not _is_temporary(k, rest[-1] - now_ms)}

    def has_its_expiry_time(self, key, found):
        written = self.written[key].expiry_ms
        if NO_TTL in (written, found.expiry_ms):
            return written == found.expiry_ms
        return abs(written - found.expiry_ms) <= self.drift_ms[key]

    def _named(self, rows):
        """A key in another database than its own is another key."""
        for key, db, *rest in rows:
            yield key if self.db_of.get(key, db) == db else stray(key, db), *rest

    def _index_node(self):
        return next(node for node, own in self.servers.by_primary([INDEX]).items() if own)

    def _some_sessions(self, dice, node, share):
        known = self.ttls([node]).keys() & self.written.keys()  # it knows of no new names
        keys = sorted(key for key in known if key.startswith(b"session:"))
        return dice.sample(keys, int(len(keys) * share))

    def _rows(self, nodes, script, *arguments):
        return patiently(lambda: [r for n in nodes for r in n.call("EVAL", script, 0, *arguments)])

    def _write(self, node, mode, rows):
        words = chain(*((key, self.db_of[key], *row) for key, row in rows.items()))
        return self._rows([node], _WRITE, mode, *words)
