local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local now = now_ms()

-- Redis 6.2 has no PEXPIRETIME, and its clock runs on inside a script. The sum of the time and a
-- TTL is exact when the time is the same before and after the TTL was read.
local function expiry_of(key, ttl)
  if ttl < 0 then return -1 end
  local after = now_ms()
  while after ~= now do
    now, ttl, after = after, redis.call('PTTL', key), now_ms()
  end
  return math.min(now + ttl, 9e15) -- Lua counts exactly up to here, 285,000 years away
end
