-- After: big_types
-- Reads a piece of KEYS[1], whose type and length were ARGV[1] and [2], from the offset or cursor
-- ARGV[3]. ARGV[4] is its budget in bytes, where an element counts as ARGV[5] bytes more than it
-- has. It reads ARGV[6] elements at a time, so that a run of big ones soon ends the piece.
-- ARGV[7] is the longest element to take, and ARGV[8] is 1 if fields can have TTLs.
-- Returns x if the key has changed; or the length of an element that is too long; or the next
-- position, which is 0 at the end, and the elements as docs/formats.md describes them.
local key, type, length, position = KEYS[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
local budget, overhead, step = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])
local longest = tonumber(ARGV[7])
if redis.call('TYPE', key).ok ~= type or redis.call(LENGTH[type], key) ~= length then return 'x' end

local function range(command, count, ...)
  local first, after = position, position + count
  position = after < length and string.format('%d', after) or '0'
  return redis.call(command, key, first, string.format('%d', after - 1), ...)
end

local function scan(command)
  local page = redis.call(command, key, position, 'COUNT', ARGV[6])
  position = page[1]
  return page[2]
end

local function with_expiry_times(page)
  local fields, out = {}, {}
  for i = 1, #page / 2 do fields[i] = page[2 * i - 1] end
  local has_ttls = ARGV[8] == '1' and #fields > 0
  local times = has_ttls and redis.call('HPEXPIRETIME', key, 'FIELDS', #fields, unpack(fields)) or {}
  for i = 1, #fields do
    local time, at = times[i] or -1, #out
    if time ~= -2 then
      out[at + 1], out[at + 2] = fields[i], page[2 * i]
      out[at + 3] = time < 0 and '' or string.format('%.0f', time)
    end
  end
  return out
end

if type == 'string' then
  local part = range('GETRANGE', budget)
  return {position, {part}}
end
-- ARGV[9] onwards are the groups with pending entries. Returns the last id that the piece covers,
-- or +; the entries; each group's pending ones, which may go further; and the time.
if type == 'stream' then
  local last, entries, pending, time = '+', {}, {}, redis.call('TIME')
  for i = 9, #ARGV do
    local most = math.ceil(ARGV[4] / overhead / 2 / (#ARGV - 8))
    local page = redis.pcall('XPENDING', key, ARGV[i], position, last, most)
    if page.err then return page.err:find('NOGROUP') and 'x' or page end
    if #page == most then last = page[most][1] end
    pending[i - 8], budget = page, budget - overhead * #page
  end
  repeat
    local page = redis.call('XRANGE', key, position, last, 'COUNT', step)
    for _, entry in ipairs(page) do
      local size = 0
      for _, text in ipairs(entry[2]) do size = size + #text end
      if size > longest then return size end
      entries[#entries + 1], budget = entry, budget - size - overhead * math.ceil(#entry[2] / 8)
    end
    local id = #page == step and page[step][1] or last
    if budget <= 0 or id == '18446744073709551615-18446744073709551615' then last = id end
    position = '(' .. id
  until id == last
  return {last, entries, pending, time[1] * 1000 + math.floor(time[2] / 1000)}
end
local width, out, count = type == 'hash' and 3 or type == 'zset' and 2 or 1, {}, 0
repeat
  local page = type == 'hash' and with_expiry_times(scan('HSCAN'))
    or type == 'set' and scan('SSCAN')
    or type == 'zset' and range('ZRANGE', step, 'WITHSCORES')
    or range('LRANGE', step)
  for i = 1, #page do
    local text = page[i]
    if #text > longest then return #text end
    out[count + i], budget = text, budget - #text
  end
  count, budget = count + #page, budget - overhead * math.max(#page / width, step)
until position == '0' or budget <= 0
return {position, out}
