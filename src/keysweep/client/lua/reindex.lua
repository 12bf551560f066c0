-- Puts members back in the index KEYS[1], whose expiry time was ARGV[1]. Then come scores and
-- members; the score is '' for a set. An index that was emptied has lost its expiry time too.
local index, expiry = KEYS[1], tonumber(ARGV[1])
local is_new = redis.call('EXISTS', index) == 0
for i = 2, #ARGV, 2 do
  if ARGV[i] == '' then
    redis.call('SADD', index, ARGV[i + 1])
  else
    redis.call('ZADD', index, 'NX', ARGV[i], ARGV[i + 1])
  end
end
if is_new and expiry >= 0 then redis.call('PEXPIREAT', index, ARGV[1]) end
return 0
