-- KEYS[1] is an index, and ARGV[1] says whether it expires.
local index = KEYS[1]
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
-- The index outlives its keys by this much, for the clocks of other nodes.
local MARGIN_MS = 60000

-- A score is an expiry time plus half a millisecond. In a marked index, that half tells
-- `keysweep delete --index` that the key may not be written yet. Scores only rise, since writes
-- can arrive out of order.
local function add_to_index(name, ttl)
  local expires_at = string.format('%d', now + ttl)
  redis.call('ZADD', index, 'GT', expires_at .. '.5', name)
  if ARGV[1] == '1' and redis.call('PTTL', index) < ttl + MARGIN_MS then
    redis.call('PEXPIRE', index, string.format('%d', ttl + 2 * MARGIN_MS))
  end
  return expires_at
end
