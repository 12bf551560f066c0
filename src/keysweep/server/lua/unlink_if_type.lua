-- Unlinks those of KEYS whose type is ARGV[1]. Returns {unlinked, of another type}.
-- One key a call: a multi-key command across slots breaks scripting on Valkey 9.1.0.
local unlinked, other = 0, 0
for _, key in ipairs(KEYS) do
  local kind = string.lower(redis.call('TYPE', key).ok)
  if kind == ARGV[1] then
    unlinked = unlinked + redis.call('UNLINK', key)
  elseif kind ~= 'none' then
    other = other + 1
  end
end
return {unlinked, other}
