-- After: conditions
-- KEYS are the keys, and then their new names. The letter t: the new name is taken.
local letters, total = {}, #KEYS / 2
for i = 1, total do
  letters[i] = excluded(KEYS[i])
    or (redis.call('RENAMENX', KEYS[i], KEYS[total + i]) == 1 and 'c' or 't')
end
return table.concat(letters)
