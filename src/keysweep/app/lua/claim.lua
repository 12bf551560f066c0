-- KEYS[1] is an entry. While it is being loaded, it is a sorted set of the loaders' tokens, each
-- scored by the time until which others wait for it. ARGV: a token, that wait in ms,
-- and 0 if the caller will only wait.
-- Returns the value if there is one by now; else 1 if the caller is to load it, or, if it is to
-- wait, the loaders' tokens with spaces between them.
local KEEP_MS = 3600000 -- a loader that takes this much longer than the wait stores nothing
if redis.call('TYPE', KEYS[1]).ok == 'string' then return { redis.call('GET', KEYS[1]) } end
if redis.call('ZSCORE', KEYS[1], ARGV[1]) then return 1 end -- the client has sent this again
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
if ARGV[3] == '0' or redis.call('ZCOUNT', KEYS[1], string.format('%d', now), '+inf') > 0 then
  return table.concat(redis.call('ZRANGE', KEYS[1], 0, -1), ' ')
end
redis.call('ZADD', KEYS[1], string.format('%d', now + ARGV[2]), ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', string.format('%d', now - KEEP_MS))
redis.call('PEXPIRE', KEYS[1], string.format('%d', ARGV[2] + KEEP_MS))
return 1
