-- ARGV holds scores and members. Takes each member out of the sorted set KEYS[1] if that is its score.
for i = 1, #ARGV, 2 do
  local score = redis.call('ZMSCORE', KEYS[1], ARGV[i + 1])[1]
  if score and tonumber(score) == tonumber(ARGV[i]) then redis.call('ZREM', KEYS[1], ARGV[i + 1]) end
end
return 0
