-- Takes members out of the index KEYS[1] with the command ARGV[1], unless one of their keys exists.
-- Each has ARGV[2] of the other KEYS. ARGV[3] members follow, and then any scores that they must
-- still have; '' is any.
local each, total = tonumber(ARGV[2]), tonumber(ARGV[3])

local function exists(first, last)
  return redis.call('EXISTS', unpack(KEYS, 2 + (first - 1) * each, 1 + last * each)) > 0
end

local function has_score(member, wanted)
  if not wanted or wanted == '' then return true end
  return tonumber(redis.call('ZMSCORE', KEYS[1], member)[1] or '') == tonumber(wanted)
end

local step = math.ceil(1000 / each)  -- Redis 6.2.6 crashes on about 8,000 arguments
for first = 1, total, step do
  local last, going = math.min(first + step - 1, total), {}
  local has_keys = exists(first, last)
  for i = first, last do
    if not (has_keys and exists(i, i)) and has_score(ARGV[3 + i], ARGV[3 + total + i]) then
      going[#going + 1] = ARGV[3 + i]
    end
  end
  if going[1] then redis.call(ARGV[1], KEYS[1], unpack(going)) end
end
return 0
