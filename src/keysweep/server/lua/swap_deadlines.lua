-- From ARGV[6], two for each key: the deadlines that it may have, each between commas, or '' for
-- any; and the one that it gets.
local letters = {}
for i, key in ipairs(KEYS) do
  local letter, ttl = excluded(key)
  if not letter then
    local old, expected, new = deadline_of(key, ttl), ARGV[4 + 2 * i], tonumber(ARGV[5 + 2 * i])
    if old == new then
      letter = 's'
    elseif expected ~= '' and not expected:find(string.format(',%.0f,', old), 1, true) then
      letter = 'x'
    elseif new >= 0 and new <= now then
      letter = 'l'
    else
      letter = 'c'
      set_deadline(key, new)
    end
  end
  letters[i] = letter
end
return table.concat(letters)
