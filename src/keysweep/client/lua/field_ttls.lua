-- Looks at the TTLs of up to 16 fields of each hash. It reads no value.
-- Returns a number for each key: -1 if no such field has a TTL, 0 if only some have one, and
-- otherwise the longest TTL in milliseconds. The hash goes when its last field does.
-- For a snapshot, ARGV[1] is the Unix time from which TTLs count.
local most, as_of_ms = 16, tonumber(ARGV[1])
-- A plain listpack has no room for TTLs, so most keys need only the first call.
local may_hold_ttls = {listpackex = true, hashtable = true}

local function longest_ttl(key)
  local encoding = redis.call('OBJECT', 'ENCODING', key)
  if not may_hold_ttls[encoding] or redis.call('TYPE', key).ok ~= 'hash' then return -1 end
  local page = redis.call('HSCAN', key, 0, 'COUNT', most, 'NOVALUES')[2]
  if #page == 0 then return -1 end
  -- A small hash comes whole, and Redis sorts it by TTL, so the first and last field must be taken.
  local fields, count = {}, math.min(#page, most)
  for i = 1, count do
    fields[i] = page[1 + math.floor((i - 1) * (#page - 1) / math.max(1, count - 1))]
  end
  local longest, has_permanent = -1, false
  for _, ttl in ipairs(redis.call(as_of_ms and 'HPEXPIRETIME' or 'HPTTL', key, 'FIELDS', count, unpack(fields))) do
    -- Of a field that has expired since, Redis tells no time.
    if as_of_ms and ttl ~= -1 then ttl = math.max(0, ttl - as_of_ms) end
    longest, has_permanent = math.max(longest, ttl), has_permanent or ttl == -1
  end
  if longest < 0 then return -1 end
  return has_permanent and 0 or math.max(1, longest)
end

local out = {}
for i, key in ipairs(KEYS) do out[i] = longest_ttl(key) end
return out
