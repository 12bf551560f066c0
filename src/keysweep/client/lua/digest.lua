-- After: conditions
-- From ARGV[4] on: the room for each key. Returns each key's digest, size and TTL.
local out = {}
for i, key in ipairs(KEYS) do out[i] = {digest_of(key, tonumber(ARGV[3 + i]))} end
return out
