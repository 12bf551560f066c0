-- Replaces the value only if the key has a TTL. Returns what PTTL said, or 0 if it has written.
local ttl = redis.call('PTTL', KEYS[1])
if ttl < 0 then return ttl end
redis.call('SET', KEYS[1], ARGV[1], 'XX', 'KEEPTTL')
return 0
