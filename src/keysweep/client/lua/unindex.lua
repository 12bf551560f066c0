-- Takes the other KEYS out of the index KEYS[1] with the command ARGV[1], unless they exist again.
-- ARGV[i], if it is given and not '', is the score that KEYS[i] must still have.
local function has_score(key, wanted)
  if not wanted or wanted == '' then return true end
  return tonumber(redis.call('ZMSCORE', KEYS[1], key)[1] or '') == tonumber(wanted)
end

for i = 2, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 and has_score(KEYS[i], ARGV[i]) then
    redis.call(ARGV[1], KEYS[1], KEYS[i])
  end
end
return 0
