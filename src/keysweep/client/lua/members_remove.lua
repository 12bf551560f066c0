-- After: member_types
-- The number of keys with members follows. Each has a count, and for that many members: the member,
-- the value and expiry time that it must still have, and a 1 if the next of the other KEYS must not
-- exist. Returns a letter for each member: c removed, g gone, f its key exists, x not as it was read.
local REMOVE = {hash = 'HDEL', set = 'SREM', zset = 'ZREM'}
local count, results = tonumber(take()), {}
local other = count

local function remove(member, value, time, is_guarded)
  if is_guarded and call('EXISTS', KEYS[other]) == 1 then return 'f' end
  local length = length_of(member)
  if not length then return 'g' end
  if (type == 'hash' and length ~= #value) -- it may have become long
    or value_of(member) ~= value or expiry_of_field(member) ~= tonumber(time)
  then return 'x' end
  return call(REMOVE[type], key, member) == 1 and 'c' or 'g'
end

for i = 1, count do
  local is_same_type, letters = begin(i) == type, {}
  if redis.acl_check_cmd and not redis.acl_check_cmd(ADD[type], key, '0', '') then
    return redis.error_reply('NOPERM without ' .. ADD[type] .. ', a member could not be put back')
  end
  for j = 1, tonumber(take()) do
    local member, value, time, is_guarded = take(), take(), take(), take() == '1'
    if is_guarded then other = other + 1 end
    letters[j] = is_same_type and remove(member, value, time, is_guarded) or 'g'
  end
  results[i] = table.concat(letters)
end
return results
