-- An expiry time of -1 is none.
local function set_expiry(key, expiry)
  if expiry < 0 then return redis.call('PERSIST', key) end
  -- Redis 7.2.0 to 7.2.4 would pass a round number on as 1.8e+12.
  return redis.call('PEXPIREAT', key, string.format('%.0f', expiry))
end

-- ARGV[4] is EXPIRE's flags, which Redis 6.2 lacks. ARGV[5] is 'in' if the amounts that follow,
-- one for each key, count from now. Returns the key's letter, and its old and new expiry time.
local function plan(i, key)
  local letter, ttl = excluded(key)
  if letter then return letter, 0, 0 end
  local rule = ARGV[4]
  if rule == 'nx' and ttl >= 0 then return 's', 0, 0 end
  local old, new = expiry_of(key, ttl), ARGV[5 + i] + (ARGV[5] == 'in' and now or 0)
  if old < 0 then
    if rule ~= 'nx' and rule ~= 'lt' and rule ~= 'always' then return 's', 0, 0 end
  elseif (rule:find('gt') and new <= old) or (rule:find('lt') and new >= old) then
    return 's', 0, 0
  elseif new == old then
    return 'u', 0, 0 -- unchanged; counting it would use up --max-keys each time a run wraps round
  end
  -- An expiry time in the past would delete the key here and now.
  return new >= 0 and new <= now and 'l' or 'c', old, new
end
