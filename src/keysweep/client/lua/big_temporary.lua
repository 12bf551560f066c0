-- The start of the scripts that build the value of KEYS[1] under the temporary key KEYS[2].
-- ARGV[1] is its type and ARGV[2] the temporary key's TTL. Each answers with a letter: c done,
-- s the key exists, l too late, x the temporary key has expired or been evicted.
local key, temporary, type, ttl_ms = KEYS[1], KEYS[2], ARGV[1], ARGV[2]
local ADD = {hash = 'HSET', set = 'SADD', zset = 'ZADD', list = 'RPUSH'}

-- A collection holds a placeholder until it is whole, so that it exists even while it has nothing
-- else, as when all of its fields so far have expired.
local function remove_placeholder(placeholder)
  if type == 'list' then return redis.call('LPOP', temporary) end
  local command = ({hash = 'HDEL', set = 'SREM', zset = 'ZREM'})[type]
  return command and redis.call(command, temporary, placeholder)
end
