-- For each key its type and size. If ARGV[1] is 1, a sorted set's lowest and highest score follow.
local SIZE, found = {hash = 'HLEN', set = 'SCARD', zset = 'ZCARD'}, {}
for i, key in ipairs(KEYS) do
  local type = redis.call('TYPE', key).ok
  found[i] = {type, SIZE[type] and redis.call(SIZE[type], key) or 0}
  if type == 'zset' and ARGV[1] == '1' then
    found[i][3] = redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
    found[i][4] = redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]
  end
end
return found
