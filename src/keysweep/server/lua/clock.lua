local function now_ms()
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Redis 6.2 has no PEXPIRETIME, and its clock runs on inside a script. The sum of the time and
-- the TTL is exact when both were read in the same millisecond.
local function deadline_of(key, ttl)
  if ttl < 0 then return -1 end
  local before, after
  repeat
    before, ttl, after = now_ms(), redis.call('PTTL', key), now_ms()
  until before == after
  return before + ttl
end
