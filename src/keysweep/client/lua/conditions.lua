-- The start of every script that changes keys. ARGV[1] to [5] are the filters; '' is none.
-- A script answers with one letter for each key: c changed, g gone, f filtered out,
-- s skipped by the rule, l too late, x not as it was saved.
local kind, no_ttl = ARGV[1], ARGV[2] ~= ''
local ttl_over, idle_over, larger_than = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

-- Keys that hold the same small integer can share one object, and so one idle time. An idle time
-- within a day of the clock's range is an access in the future: the clock has been set back.
local function is_idle(key)
  local idle = redis.call('OBJECT', 'IDLETIME', key)
  return idle > idle_over and idle <= 2^24 - 86400 and redis.call('OBJECT', 'REFCOUNT', key) == 1
end

-- The letter of a key that is not selected, else false; and its TTL. It touches no idle time.
local function excluded(key)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return 'g' end
  if (no_ttl and ttl >= 0)
    or (ttl_over and ttl <= ttl_over)
    or (kind ~= '' and string.lower(redis.call('TYPE', key).ok) ~= kind)
    or (idle_over and not is_idle(key))
    or (larger_than and redis.call('MEMORY', 'USAGE', key) <= larger_than)
  then return 'f' end
  return false, ttl
end
