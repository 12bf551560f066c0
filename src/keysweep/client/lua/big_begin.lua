-- After: big_types big_temporary
-- ARGV[3] is the placeholder, ARGV[4] is 1 to replace the key, ARGV[5] is a string's length,
-- and ARGV[6] is 1 if any field has a TTL. KEYS[3] onwards are the temporary keys of all tries.
local placeholder = ARGV[3]
for i = 3, #KEYS do redis.call('UNLINK', KEYS[i]) end
if redis.call('EXISTS', key) == 1 and ARGV[4] ~= '1' then return 's' end

-- Each command is tried while it can do nothing, since a script that fails is not rolled back.
redis.call('TIME')
redis.call('PERSIST', temporary)
redis.call('PEXPIRE', temporary, ttl_ms)
redis.call('PEXPIREAT', temporary, '1')
redis.call(LENGTH[type], temporary)
remove_placeholder(placeholder)
if ARGV[6] == '1' then redis.call('HPEXPIREAT', temporary, '1', 'FIELDS', '1', placeholder) end

if type == 'string' then
  -- Room for all of it: a string that grows is copied again and again. The server clears what it
  -- is asked for, which takes time. To a string that exists it adds as much again, up to 1 MB,
  -- which does not. So it is asked for that much less.
  local asked = math.max(math.ceil(ARGV[5] / 2), ARGV[5] - 2^20, 1)
  redis.call('SETRANGE', temporary, '0', '\0')
  redis.call('SETRANGE', temporary, string.format('%d', asked - 1), '\0')
elseif type == 'stream' then -- which can be empty, and so needs no placeholder
  redis.call('XGROUP', 'CREATE', temporary, placeholder, '0', 'MKSTREAM')
  redis.call('XGROUP', 'DESTROY', temporary, placeholder)
elseif type == 'hash' then
  redis.call('HSET', temporary, placeholder, '')
elseif type == 'zset' then
  redis.call('ZADD', temporary, '0', placeholder)
else
  redis.call(ADD[type], temporary, placeholder)
end
redis.call('PEXPIRE', temporary, ttl_ms)
redis.call('RENAME', temporary, temporary)
return 'c'
