-- For a string, ARGV[3] is an offset and ARGV[4] the bytes. For a collection, ARGV[3] says how many
-- arguments follow for its command. After those come fields, each with its expiry time.
if redis.call('PEXPIRE', temporary, ttl_ms) == 0 then return 'x' end
if type == 'string' then
  redis.call('SETRANGE', temporary, ARGV[3], ARGV[4])
  return 'c'
end
local last = 3 + ARGV[3]
-- Redis 6.2.6 crashes on a call with about 8,000 arguments.
for first = 4, last, 1000 do
  redis.call(ADD[type], temporary, unpack(ARGV, first, math.min(first + 999, last)))
end
for i = last + 1, #ARGV, 2 do
  redis.call('HPEXPIREAT', temporary, ARGV[i + 1], 'FIELDS', '1', ARGV[i])
end
return 'c'
