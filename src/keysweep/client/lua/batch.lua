-- For the scripts of a backup, whose cost is mostly Lua's own. Their tables hold only what is
-- unusual about a key, so that they stay empty for a batch of small strings.
local call, keys, total = redis.call, KEYS, #KEYS

-- The letters of the keys that are not selected, and the expiry times of those that have one.
local function select_all()
  local letters, times = {}, {}
  for i = 1, total do
    local letter, ttl
    if has_filters then letter, ttl = excluded(keys[i]) else ttl = call('PTTL', keys[i]) end
    if letter or ttl == -2 then letters[i] = letter or 'g' elseif ttl >= 0 then times[i] = ttl end
  end
  local is_steady = not next(times) or now_ms() == now
  for i, ttl in pairs(times) do
    times[i] = is_steady and math.min(now + ttl, 9e15) or expiry_of(keys[i], call('PTTL', keys[i]))
  end
  return letters, times
end

-- Runs a command on the keys that have no entry in `left_out`. They share a slot, being declared.
-- Returns its replies: one for each 1,000 keys, since Redis 6.2.6 crashes on about 8,000.
local function call_on_others(command, left_out)
  local others, replies = keys, {}
  if next(left_out) then
    others = {}
    for i = 1, total do
      if not left_out[i] then others[#others + 1] = keys[i] end
    end
  end
  for first = 1, #others, 1000 do
    replies[#replies + 1] = call(command, unpack(others, first, math.min(first + 999, #others)))
  end
  return replies
end
