-- After: conditions
-- From ARGV[4] on: the room for each key. Returns each key's digest and size.
local out = {}
for i, key in ipairs(KEYS) do
  out[2 * i - 1], out[2 * i] = digest_of(key, tonumber(ARGV[3 + i]))
end
return out
