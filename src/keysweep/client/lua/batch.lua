-- For all KEYS: the letters of those that are not selected, the expiry times of the others, and
-- whether any has one. The clock is read once, unless it has moved on meanwhile.
local function select_all()
  local letters, times, has_ttls = {}, {}, false
  for i = 1, #KEYS do
    local letter, ttl = excluded(KEYS[i])
    letters[i], times[i] = letter, ttl or -1
    has_ttls = has_ttls or times[i] >= 0
  end
  local is_steady = not has_ttls or now_ms() == now
  for i = 1, has_ttls and #KEYS or 0 do
    if times[i] >= 0 then
      times[i] = is_steady and math.min(now + times[i], 9e15)
        or expiry_of(KEYS[i], redis.call('PTTL', KEYS[i]))
    end
  end
  return letters, times, has_ttls
end

-- Redis 6.2.6 crashes on a call with about 8,000 arguments.
local MOST_ARGUMENTS = 1000
