-- After: conditions clock expiry
local letters = {}
for i, key in ipairs(KEYS) do
  local letter, _, new = plan(i, key)
  if letter == 'c' then set_expiry(key, new) end
  letters[i] = letter
end
return table.concat(letters)
