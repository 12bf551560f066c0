-- After: conditions
-- From ARGV[4] on: the room for each key. Returns each key's digest, size and TTL.
local out = {}
for i, key in ipairs(KEYS) do
  local is_ruled_out = has_filters and excluded(key) == 'f'
  out[i] = is_ruled_out and {'f', 0, 0} or {digest_of(key, tonumber(ARGV[3 + i]))}
end
return out
