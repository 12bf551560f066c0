-- What is due to go from a key. The settings are those of Trimming.arguments; '' is none.
local call, most, keep = redis.call, tonumber(ARGV[4]), ARGV[5]
local min, max, earliest, latest = ARGV[6], ARGV[7], tonumber(ARGV[8]), tonumber(ARGV[9])
local cutoff, minds_groups, FIRST = ARGV[10], ARGV[11] == '1', 12
local are_highest = max == '+inf'
local LENGTH = {list = 'LLEN', zset = 'ZCARD', stream = 'XLEN'}
local YEAR_2000_MS = 946684800000

local function score_at(key, rank) return call('ZRANGE', key, rank, rank, 'WITHSCORES')[2] end

local function id_from(key, start)
  local entry = call('XRANGE', key, start, '+', 'COUNT', 1)[1]
  return entry and entry[1]
end

-- Each group's name, with the oldest entry that it has not acknowledged, and that it has not read.
local function needed_by_groups(key, first)
  local needed = {}
  for _, group in ipairs(minds_groups and call('XINFO', 'GROUPS', key) or {}) do
    local pending = group[6] > 0 and call('XPENDING', key, group[2], first, '+', 1)[1]
    local unread = id_from(key, '(' .. group[8]) -- it is the older of the two after XGROUP SETID
    if pending then needed[#needed + 1] = {group[2], id_from(key, pending[1]) or pending[1]} end
    if unread then needed[#needed + 1] = {group[2], unread} end
  end
  return needed
end

-- The type, the length and how many are due: -1 if the scores or ids are no times. A stream's old
-- entries cannot be counted quickly, so all of it stands for them. Its first id and groups follow.
local function state_of(key)
  local type = call('TYPE', key).ok
  local length = LENGTH[type] and call(LENGTH[type], key) or 0
  local due = math.max(0, length - (most or length))
  if type == 'zset' and min ~= '' then
    if tonumber(score_at(key, 0)) < earliest or tonumber(score_at(key, -1)) > latest then
      return {type, length, -1}
    end
    due = math.max(due, call('ZCOUNT', key, min, max))
  elseif type == 'stream' and length > 0 then
    local first = id_from(key, '-')
    if cutoff ~= '' and tonumber(first:match('%d+')) < YEAR_2000_MS then return {type, length, -1} end
    if cutoff ~= '' and id_from(key, cutoff) ~= first then due = length end
    if due > 0 then return {type, length, due, first, needed_by_groups(key, first)} end
  end
  return {type, length, due}
end
