-- ARGV[6] is the largest value to dump, and ARGV[7] the largest that the batch has made no room
-- for; ARGV[8] is 1 if small strings may be read with MGET; ARGV[9] has a 1 for each key that the
-- batch has room for. Returns the keys' letters, their answers, and their expiry times if any has
-- one. The answer is the value for the letter v, the dump for d, and the size for b, too big.
local limit, small, room = tonumber(ARGV[6]), tonumber(ARGV[7]), ARGV[9]
local letters, times, has_ttls = select_all()
local answers, small_keys, places, count = {}, {}, {}, 0

local function fits(i, size)
  return size <= small or (size <= limit and room:sub(i, i) == '1')
end

for i = 1, #KEYS do
  local key, size = KEYS[i], 0
  if not letters[i] then
    size = redis.call('MEMORY', 'USAGE', key)
    -- Five samples can miss one huge element. Under the limit there are few enough to see all.
    if size > 300 and fits(i, size) then size = redis.call('MEMORY', 'USAGE', key, 'SAMPLES', '0') end
    if size <= small and ARGV[8] == '1' then
      count = count + 1
      small_keys[count], places[count] = key, i
    else
      letters[i] = fits(i, size) and 'd' or 'b'
    end
  end
  answers[i] = letters[i] == 'd' and redis.call('DUMP', key) or size
end

-- MGET costs a fraction of DUMP, and answers nil for a key that is not a string.
for first = 1, count, MOST_ARGUMENTS do
  local last = math.min(first + MOST_ARGUMENTS - 1, count)
  local values = redis.call('MGET', unpack(small_keys, first, last))
  for n = first, last do
    local i, value = places[n], values[n - first + 1]
    letters[i], answers[i] = value and 'v' or 'd', value or redis.call('DUMP', KEYS[i])
  end
end
return {table.concat(letters), answers, has_ttls and times or {}}
