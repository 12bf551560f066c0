-- ARGV[6] is the largest value to dump. Then come each key's saved deadline and payload's SHA-1.
local limit, letters = tonumber(ARGV[6]), {}
for i, key in ipairs(KEYS) do
  local letter, ttl = excluded(key)
  if not letter then
    local is_same = deadline_of(key, ttl) == tonumber(ARGV[5 + 2 * i])
      and redis.call('MEMORY', 'USAGE', key) <= limit
      and redis.sha1hex(redis.call('DUMP', key)) == ARGV[6 + 2 * i]
    letter = is_same and redis.call('UNLINK', key) == 1 and 'c' or 'x'
  end
  letters[i] = letter
end
return table.concat(letters)
