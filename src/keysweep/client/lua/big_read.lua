-- Reads a piece of KEYS[1], whose type and length were ARGV[1] and [2], from the offset or cursor
-- ARGV[3]. ARGV[4] is its budget in bytes, where an element counts as ARGV[5] bytes more than it
-- has. It reads ARGV[6] elements at a time, so that a run of big ones soon ends the piece.
-- ARGV[7] is the longest element to take, and ARGV[8] is 1 if fields can have TTLs.
-- Returns x if the key has changed; or the length of an element that is too long; or the next
-- position, which is 0 at the end, and the elements as storage/backup_pieces.py describes them.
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
