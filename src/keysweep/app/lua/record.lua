-- With the key as KEYS[2], ARGV continues: TTL, 'set' or 'count', value. Else: TTL, the key's name,
-- and the member that marks the index. Each write renews it, so it is never pruned here.
-- Returns the count or else the expiry time; in a list with overdue keys, if it is time to prune.
local WORTH_PRUNING, MOST_PRUNED = 50, 100
local key = KEYS[2]
local result = add_to_index(key or ARGV[3], tonumber(ARGV[2]))
if key and ARGV[3] == 'set' then
  redis.call('SET', key, ARGV[4], 'PXAT', result)
elseif key then
  result = count(key, ARGV[4], 'PEXPIREAT', result)
else
  redis.call('ZADD', index, 'GT', result .. '.5', ARGV[4])
end

local due = string.format('%d', now)
local overdue = redis.call('ZCOUNT', index, '-inf', due)
local marks = key and 0 or 1
if overdue == 0 or (overdue < WORTH_PRUNING and overdue * 2 < redis.call('ZCARD', index) - marks) then
  return result
end
return { result, unpack(redis.call('ZRANGEBYSCORE', index, '-inf', due, 'LIMIT', 0, MOST_PRUNED)) }
