-- After: clock lasts
-- The DUMP of a key that lasts until ARGV[1] and takes at most ARGV[2] bytes. Else t.
local bytes = redis.call('MEMORY', 'USAGE', KEYS[1]) or math.huge
return bytes <= tonumber(ARGV[2]) and lasts(KEYS[1], ARGV[1]) and redis.call('DUMP', KEYS[1]) or 't'
