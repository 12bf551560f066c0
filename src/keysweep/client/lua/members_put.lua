-- After: clock member_types
-- A 1 follows to replace a member that is there, and a 1 to change nothing. Each key has its expiry
-- time, which it has lost if it was emptied, a count, and that many members, each with its value and
-- its own expiry time. A list's entries have LPUSH or RPUSH for a value. Returns a letter for each:
-- c put back, s there already, l too late, t the key has another type, n no field TTLs here.
local replace, is_dry_run, results = take() == '1', take() == '1', {}

local function put(member, value, time)
  if time ~= '-1' and tonumber(time) <= now then return 'l' end
  if time ~= '-1' and not has_ttls then return 'n' end
  if not replace and type ~= 'list' and length_of(member) then return 's' end
  if is_dry_run then return 'c' end
  if type == 'list' then
    call(value, key, member)
  elseif type == 'set' then
    call('SADD', key, member)
  elseif type == 'zset' then
    call('ZADD', key, value, member)
  else
    call('HSET', key, member, value)
    if time ~= '-1' then call('HPEXPIREAT', key, time, 'FIELDS', '1', member) end
  end
  return 'c'
end

for i = 1, #KEYS do
  local found, expiry, letters = begin(i), take(), {}
  local has_expiry = found == 'none' and expiry ~= '-1'
  local refusal = (found ~= type and found ~= 'none' and 't')
    or (has_expiry and tonumber(expiry) <= now and 'l')
  for j = 1, tonumber(take()) do
    local member, value, time = take(), take(), take()
    letters[j] = refusal or put(member, value, time)
  end
  if has_expiry and not (refusal or is_dry_run) then call('PEXPIREAT', key, expiry) end
  results[i] = table.concat(letters)
end
return results
