-- ARGV holds scores and members. Takes each member out of the sorted set KEYS[1] if that is its score.
for first = 1, #ARGV, 2000 do  -- Redis 6.2.6 crashes on about 8,000 arguments
  local members, going = {}, {}
  for i = first + 1, math.min(first + 1999, #ARGV), 2 do members[#members + 1] = ARGV[i] end
  for i, score in ipairs(redis.call('ZMSCORE', KEYS[1], unpack(members))) do
    local wanted = ARGV[first + 2 * i - 2]
    if score == wanted or (score and tonumber(score) == tonumber(wanted)) then
      going[#going + 1] = members[i]
    end
  end
  if going[1] then redis.call('ZREM', KEYS[1], unpack(going)) end
end
return 0
