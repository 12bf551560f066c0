-- The start of every script that changes keys. ARGV[1] to [3] are the filters; '' is none.
-- A script answers with one letter for each key: c changed, g gone, f filtered out,
-- i no longer in the index, s skipped by the rule, l too late, x written since it was read.
-- Other files ask only `has_filters` and `excluded`, so that none can forget a filter.
local has_filters = ARGV[1] ~= '' or ARGV[2] ~= '' or ARGV[3] ~= ''

-- ARGV[1] has those with one value, by the names in keys/conditions.py. A text is in hex, after
-- a quote: "type='736574 no_ttl=True larger_than=60".
local filter = {}
for name, quote, value in ARGV[1]:gmatch("(%S+)=('?)(%S*)") do
  filter[name] = quote == '' and (tonumber(value) or true)
    or value:gsub('..', function(hex) return string.char(tonumber(hex, 16)) end)
end

-- For a snapshot, the rest of the script sees a clock that has stopped when the file was saved.
local redis = redis
if filter.as_of_ms then
  local call = redis.call
  redis = {pcall = redis.pcall, call = function(command, ...)
    if command == 'TIME' then return {filter.as_of_ms / 1000, 0} end
    local reply = call(command, ...)
    if command ~= 'PTTL' or reply < 0 then return reply end
    return math.max(0, call('PEXPIRETIME', ...) - filter.as_of_ms)
  end}
end

-- The one way to measure a key, as in client/sizes.py.
local function size_of(key)
  return redis.call('MEMORY', 'USAGE', key, 'SAMPLES', '256')
end

-- Keys that hold the same small integer can share one object, and so one idle time. An idle time
-- within a day of the clock's range is an access in the future: the clock has been set back.
local function is_idle(key)
  local idle = redis.call('OBJECT', 'IDLETIME', key)
  return idle > filter.idle_over and idle <= 2^24 - 86400
    and redis.call('OBJECT', 'REFCOUNT', key) == 1
end

-- The letter of a key that is not selected, else false; and its TTL. It touches no idle time.
local function excluded_by_facts(key)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return 'g' end
  if (filter.no_ttl and ttl >= 0)
    or (filter.ttl_over and ttl <= filter.ttl_over * 1000)
    or (filter.type and string.lower(redis.call('TYPE', key).ok) ~= filter.type)
    or (filter.idle_over and not is_idle(key))
    or (filter.larger_than and size_of(key) <= filter.larger_than)
  then return 'f' end
  return false, ttl
end

-- ARGV[2] has the fields or texts that a key must have (+) or lack (-), each with its length, and
-- then the longest string to search: ' +2:id -5:admin 200000'.
local contents, excluded, longest_search = ARGV[2], excluded_by_facts
local function has_contents() return true end
if contents ~= '' then
  local texts, wanted, at = {}, {}, 1
  for i = 1, #contents do
    local sign, length, first = contents:match('^ ([+-])(%d+):()', at)
    if not sign then break end
    at = first + length
    texts[i], wanted[i] = contents:sub(first, at - 1), sign == '+'
  end
  longest_search = tonumber(contents:sub(at))

  -- zlib, gzip, zstd, LZ4, xz and bzip2. A text can be in such a value and not be found.
  local headers = {
    '^x[\1\94\156\218]', '^\31\139', '^%(\181/\253', '^\4"M\24', '^\253[7]zXZ', '^BZh%d1AY',
  }
  local function is_compressed(value)
    for _, header in ipairs(headers) do
      if value:find(header) then return true end
    end
  end

  -- The second result is true if it cannot tell.
  has_contents = function(key)
    local must_lack
    local value = filter.type == 'string' and redis.call('GET', key)
    for i, text in ipairs(texts) do
      local is_there
      if value then
        is_there = value:find(text, 1, true) ~= nil
      else
        is_there = redis.call('HEXISTS', key, text) == 1
      end
      if is_there ~= wanted[i] then return false end
      must_lack = must_lack or not wanted[i]
    end
    if value and must_lack and is_compressed(value) then return false, true end
    return true
  end

  excluded = function(key)
    local letter, ttl = excluded_by_facts(key)
    if letter then return letter end
    if (longest_search and redis.call('STRLEN', key) > longest_search) or not has_contents(key) then
      return 'f'
    end
    return false, ttl
  end
end

-- Of the value, or b if that is over `room`. Then come its size and its TTL.
local excluded_by_state = excluded
local function digest_of(key, room)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return 'g', 0, 0 end
  local size = size_of(key)
  -- Samples can miss one huge element, whose DUMP would stall the server.
  if size > 512 and size <= room then size = redis.call('MEMORY', 'USAGE', key, 'SAMPLES', '0') end
  if size > room then return 'b', size, ttl end
  return (ttl < 0 and 'p' or 't') .. redis.sha1hex(redis.call('DUMP', key)), size, ttl
end

-- Where the script cannot reach the index, ARGV[3] has each key's room, digest and TTL from before
-- the index was read. Commas part the ids, whose keys stay together: '= 2048 p5e1f -1,2048 g 0'.
-- In KEYS they follow the keys to change, unless they are the same. One that was filtered out (f)
-- must still be, one that was saved (s) must still be selected, and b never matches.
-- Otherwise it has the command that finds members in an index, and the scores that they must lie
-- between. Then come the bytes that each key has before and after its member; the last pair serves
-- the rest: 'ZMSCORE - - 4 0'. The index is then the last of the KEYS.
local members, is_listed, index = {}, {}
if ARGV[3]:sub(1, 1) == '=' then
  local to_change = #KEYS - select(2, ARGV[3]:gsub('%d+ %w+ [^ ,]+', ''))
  local is_written, last = {}, to_change
  for digests in ARGV[3]:gmatch('[^,]+') do
    local first, differs = last + 1, false
    for room, digest, ttl in digests:gmatch('(%d+) (%w+) (%S+)') do
      last = last + 1
      if digest == 'f' then
        differs = differs or not excluded_by_state(KEYS[last])
      elseif digest == 's' then
        differs = differs or excluded_by_state(KEYS[last])
      elseif not differs then
        local its_digest, _, its_ttl = digest_of(KEYS[last], tonumber(room))
        differs = digest == 'b' or its_digest ~= digest or its_ttl > tonumber(ttl)
      end
    end
    for i = first, last do is_written[KEYS[i]] = is_written[KEYS[i]] or differs end
  end
  for i = to_change > 0 and last or 0, to_change + 1, -1 do KEYS[i] = nil end
  excluded = function(key)
    if is_written[key] then return 'x' end
    return excluded_by_state(key)
  end
elseif ARGV[3] ~= '' then
  local command, low, high, lengths = ARGV[3]:match('(%a+) (%S+) (%S+) (.*)')
  local next_pair, first, last = lengths:gmatch('(%d+) (%d+)')
  index, low, high = table.remove(KEYS), tonumber(low), tonumber(high)
  for i, key in ipairs(KEYS) do
    local before, after = next_pair()
    if before then first, last = 1 + before, -1 - after end
    members[i] = key:sub(first, last)
  end
  for at = 1, #members, 1000 do  -- Redis 6.2.6 crashes on about 8,000 arguments
    local answers = redis.call(command, index, unpack(members, at, math.min(at + 999, #members)))
    for i, found in ipairs(answers) do
      is_listed[KEYS[at + i - 1]] = found and found ~= 0
        and (not low or (low < tonumber(found) and tonumber(found) < high))
    end
  end
  excluded = function(key)
    local letter, ttl = excluded_by_state(key)
    return letter or (not is_listed[key] and 'i'), ttl
  end
end
