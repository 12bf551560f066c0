-- After: clock big_types big_temporary
-- ARGV[3] is the placeholder, ARGV[4] is 1 to replace the key, ARGV[5] is the value's length or -1
-- if that is not known, and ARGV[6] is its expiry time or -1.
local length, expiry = tonumber(ARGV[5]), tonumber(ARGV[6])
if redis.call('EXISTS', temporary) == 0 then return 'x' end
remove_placeholder(ARGV[3])
local found = redis.call(LENGTH[type], temporary)
local letter = (length >= 0 and found ~= length and 'x')
  or (((found == 0 and type ~= 'stream') or (expiry >= 0 and expiry <= now)) and 'l')
  or (ARGV[4] ~= '1' and redis.call('EXISTS', key) == 1 and 's')
if letter then
  redis.call('UNLINK', temporary)
  return letter
end
redis.call('UNLINK', key) -- RENAME would free it on the main thread
redis.call('RENAME', temporary, key)
if expiry < 0 then redis.call('PERSIST', key) else redis.call('PEXPIREAT', key, ARGV[6]) end
return 'c'
