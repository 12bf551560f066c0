local function count(key, by, expire, when)
  local total = redis.call('INCRBY', key, by)
  -- From here on, a Lua number is not exact.
  if math.abs(total) >= 2 ^ 53 then total = redis.call('GET', key) end
  if when and redis.call('PTTL', key) == -1 then redis.call(expire, key, when) end
  return total
end
