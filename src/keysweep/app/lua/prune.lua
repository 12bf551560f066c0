-- ARGV continues with keys, each with the PTTL that it had a moment ago.
-- A key that has been written since then is no longer overdue, and stays.
local RECHECK_MS, LONGEST_MS = 86400000, 1e13
for i = 2, #ARGV, 2 do
  local name, ttl = ARGV[i], tonumber(ARGV[i + 1])
  if ttl ~= -2 then
    add_to_index(name, ttl == -1 and RECHECK_MS or math.min(ttl, LONGEST_MS))
  elseif tonumber(redis.call('ZSCORE', index, name) or now) < now then
    redis.call('ZREM', index, name)
  end
end
return 0
