-- After: clock member_types
-- The longest value to read follows, which is also about as much as one script reads. Each key has
-- a count and that many members. Returns for each key its expiry time; for the members that there
-- was room for their value, or the length of one that is too long, or nil; and their expiry times.
local longest, spent, results = tonumber(take()), 0, {}
for i = 1, #KEYS do
  local is_same_type, values, times, is_full = begin(i) == type, {}, {}, false
  for j = 1, tonumber(take()) do
    local member = take()
    local length = is_same_type and (type ~= 'hash' and 0 or length_of(member))
    local is_read = length and length <= longest
    is_full = is_full or (is_read and spent + length > longest)
    if not is_full then
      values[j], times[j] = length, is_same_type and expiry_of_field(member) or -1
      if is_read then values[j], spent = value_of(member), spent + length end
    end
  end
  results[i] = {expiry_of(key, call('PTTL', key)), values, times}
end
return results
