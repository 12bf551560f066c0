-- After: conditions
-- Changes nothing. ARGV[4] is the longest string that the batch has made no room for, and ARGV[5]
-- has a 1 for each key that it has room for. For each key it returns its letter; or its length if
-- it is selected, which is 0 for a hash; or the length, negated, of a string that it did not search.
-- The letter z is for a string that cannot be said to lack a text, because it is compressed.
local small, room, out = tonumber(ARGV[4]), ARGV[5], {}
for i, key in ipairs(KEYS) do
  local letter = excluded_by_facts(key)
  local length = not letter and longest_search and redis.call('STRLEN', key) or 0
  if length > 0 and (length > longest_search or (length > small and room:sub(i, i) ~= '1')) then
    out[i] = -length
  elseif letter then
    out[i] = letter
  else
    local passes, is_compressed = has_contents(key)
    out[i] = passes and length or is_compressed and 'z' or 'f'
  end
end
return out
