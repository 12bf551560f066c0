-- After: clock
-- Reads the index KEYS[1] with ARGV[1], ZMSCORE or SMISMEMBER, for the members that follow.
-- Returns the index's expiry time, and then the answer for each member.
local out = {expiry_of(KEYS[1], redis.call('PTTL', KEYS[1]))}
for i = 2, #ARGV do
  out[i] = redis.call(ARGV[1], KEYS[1], ARGV[i])[1]
end
return out
