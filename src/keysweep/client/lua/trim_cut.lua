-- After: conditions trim_due
-- The type follows, and for each key how many entries it may lose. Returns for each how many it has
-- lost, and its state after that.
local NODE_ENTRIES = 100

local function is_before(id, other)
  local ms, sequence = id:match('(%d+)-(%d+)')
  local other_ms, other_sequence = other:match('(%d+)-(%d+)')
  if ms == other_ms then ms, other_ms = sequence, other_sequence end
  return #ms < #other_ms or (#ms == #other_ms and ms < other_ms) -- too long for Lua's numbers
end

-- XTRIM takes a LIMIT only with ~, and then removes whole nodes. The rest has to be counted.
local function cut_before(key, id, count, allowed)
  local removed = call('XTRIM', key, 'MINID', '~', id, 'LIMIT', count)
  if removed < count and (removed == 0 or allowed - removed >= NODE_ENTRIES) then
    local rest = math.min(count - removed, NODE_ENTRIES)
    rest = #call('XRANGE', key, '-', '(' .. id, 'COUNT', rest)
    removed = removed + call('XTRIM', key, 'MAXLEN', call('XLEN', key) - rest)
  end
  return removed
end

local function cut_stream(key, length, needed, allowed)
  local floor
  for _, group in ipairs(needed) do
    if not floor or is_before(group[2], floor) then floor = group[2] end
  end
  local removed = math.max(0, math.min(allowed, length - (most or length)))
  if removed > 0 then
    removed = floor and cut_before(key, floor, removed, allowed)
      or call('XTRIM', key, 'MAXLEN', length - removed)
  end
  if cutoff ~= '' and removed < allowed then
    local id = floor and is_before(floor, cutoff) and floor or cutoff
    removed = removed + cut_before(key, id, allowed - removed, allowed - removed)
  end
  return removed
end

local results = {}
for i, key in ipairs(KEYS) do
  local state, allowed, removed = state_of(key), tonumber(ARGV[FIRST + i]), 0
  local type, length, due, _, needed = unpack(state)
  if type ~= ARGV[FIRST] or (has_filters and excluded(key)) then
    state = {type, length, 0}
  elseif due > 0 and type == 'stream' then
    removed = cut_stream(key, length, needed, allowed)
    state = state_of(key)
  elseif due > 0 then
    removed = math.min(due, allowed)
    if type == 'zset' then
      call('ZREMRANGEBYRANK', key, are_highest and -removed or 0, are_highest and -1 or removed - 1)
    elseif keep == 'head' then
      call('LTRIM', key, 0, -removed - 1)
    else
      call('LTRIM', key, removed, -1)
    end
    state = {type, length - removed, due - removed}
  end
  results[i] = {removed, state}
end
return results
