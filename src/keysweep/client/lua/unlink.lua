-- After: conditions
-- ARGV[4], if given, is the command that takes the member of a key that is gone out of its index.
local letters, going, has_only_index = {}, {}, ARGV[1] == '' and ARGV[2] == ''
for i, key in ipairs(KEYS) do
  local letter = not (has_only_index and is_listed[key]) and excluded(key)
  letters[i] = letter or (redis.call('UNLINK', key) == 1 and 'c' or 'g')
  if ARGV[4] and is_listed[key] and letter ~= 'f' then going[#going + 1] = members[i] end
end
for at = 1, #going, 1000 do
  redis.call(ARGV[4], index, unpack(going, at, math.min(at + 999, #going)))
end
return table.concat(letters)
