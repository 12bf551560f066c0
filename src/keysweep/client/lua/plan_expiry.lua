-- After: conditions clock expiry
local out = {}
for i, key in ipairs(KEYS) do
  out[3 * i - 2], out[3 * i - 1], out[3 * i] = plan(i, key)
end
return out
