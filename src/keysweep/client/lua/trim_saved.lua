-- After: clock conditions trim_due
-- Trimming with a backup. The type follows, and `read` or `cut`. Each answer comes after the
-- state that the key had.
local type, at, results = ARGV[FIRST], FIRST + 2, {}

local function reversed(items)
  local other = {}
  for i = 1, #items do other[i] = items[#items + 1 - i] end
  return other
end

-- From the end inwards, after the first `start`. A member comes with its score.
local function entries_of(key, start, count)
  if count <= 0 then return {} end
  local last = start + count - 1
  if type == 'zset' then
    return call(are_highest and 'ZREVRANGE' or 'ZRANGE', key, start, last, 'WITHSCORES')
  end
  if keep == 'head' then start, last = -last - 1, -start - 1 end
  local entries = call('LRANGE', key, start, last)
  return keep == 'head' and reversed(entries) or entries
end

-- Each key has how many to pass over, and to read. Returns its expiry time and that many entries.
local function read(key, state)
  local entries = entries_of(key, tonumber(ARGV[at]), state[3] > 0 and tonumber(ARGV[at + 1]) or 0)
  at = at + 2
  return {expiry_of(key, call('PTTL', key)), entries}
end

-- Each key has the number of saved entries, and those with their scores. Only what is due now and
-- was saved goes. Returns a letter for each: c removed, x not.
local function cut(key, state)
  local count, start, letters = tonumber(ARGV[at]), at, {}
  local live = entries_of(key, 0, math.min(count, state[3]))
  at = at + 1 + 2 * count
  if type == 'zset' then
    local scores = {}
    for i = 1, #live, 2 do scores[live[i]] = live[i + 1] end
    for i = 1, count do
      local member, score = ARGV[start + 2 * i - 1], ARGV[start + 2 * i]
      letters[i] = scores[member] == score and call('ZREM', key, member) and 'c' or 'x'
    end
    return table.concat(letters)
  end
  for popped = 0, count - 1 do -- by a consumer, since they were read
    local same, wanted = 0, math.min(#live, count - popped)
    while same < wanted and live[same + 1] == ARGV[start + 2 * (popped + same) + 1] do
      same = same + 1
    end
    if same == wanted and same > 0 then
      call('LTRIM', key, keep == 'head' and 0 or same, keep == 'head' and -same - 1 or -1)
      return ('x'):rep(popped) .. ('c'):rep(same) .. ('x'):rep(count - popped - same)
    end
  end
  return ('x'):rep(count)
end

for i, key in ipairs(KEYS) do
  local state = state_of(key)
  if state[1] ~= type or (has_filters and excluded(key)) then state = {type, 0, 0} end
  results[i] = {state, (ARGV[FIRST + 1] == 'read' and read or cut)(key, state)}
end
return results
