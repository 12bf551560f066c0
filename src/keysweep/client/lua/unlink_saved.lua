-- ARGV[6] is the largest value to dump, and ARGV[7] the length of the longest saved string.
-- ARGV[8] has a 1 for each key that was saved as a dump. Then comes each key's value, or its dump,
-- or the SHA-1 of a long dump; and then each key's expiry time, if any had one.
local limit, longest, dumps = tonumber(ARGV[6]), ARGV[7], ARGV[8]
local letters, times = select_all()
local total, unchanged, count = #KEYS, {}, 0

local function fingerprint(i, key)
  -- GETRANGE takes one byte more than was saved, and so is cheap whatever the key has become.
  if dumps:byte(i) ~= 49 then return redis.pcall('GETRANGE', key, '0', longest) end
  if redis.call('MEMORY', 'USAGE', key) > limit then return nil end
  local payload = redis.call('DUMP', key)
  return #payload > 200 and redis.sha1hex(payload) or payload
end

for i = 1, total do
  if not letters[i] then
    local time = ARGV[8 + total + i]
    if times[i] == (time and tonumber(time) or -1) and fingerprint(i, KEYS[i]) == ARGV[8 + i] then
      count = count + 1
      letters[i], unchanged[count] = 'c', KEYS[i]
    else
      letters[i] = 'x'
    end
  end
end
for first = 1, count, MOST_ARGUMENTS do
  redis.call('UNLINK', unpack(unchanged, first, math.min(first + MOST_ARGUMENTS - 1, count)))
end
return table.concat(letters)
