-- The start of every script that changes keys. ARGV[1] to [5] are the filters; '' is none.
-- A script answers with one letter for each key: c changed, g gone, f filtered out,
-- s spared by the rule, l too late, x not as it was saved.
local kind, no_ttl = ARGV[1], ARGV[2] ~= ''
local ttl_over, idle_over, larger_than = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])

-- The letter of a key that is not selected, else false; and its TTL. It touches no idle time.
local function excluded(key)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return 'g' end
  if (no_ttl and ttl >= 0)
    or (ttl_over and ttl <= ttl_over)
    or (kind ~= '' and string.lower(redis.call('TYPE', key).ok) ~= kind)
    or (idle_over and redis.call('OBJECT', 'IDLETIME', key) <= idle_over)
    or (larger_than and redis.call('MEMORY', 'USAGE', key) <= larger_than)
  then return 'f' end
  return false, ttl
end
