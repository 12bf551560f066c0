-- ARGV[6] is the largest value to dump. Then comes each key's fingerprint: its payload, or the SHA-1 of
-- a long one; after @ and its expiry time if it had one.
local limit, letters = tonumber(ARGV[6]), {}
for i, key in ipairs(KEYS) do
  local letter, ttl = excluded(key)
  if not letter then
    letter = 'x'
    if redis.call('MEMORY', 'USAGE', key) <= limit then
      local head = ttl < 0 and '' or string.format('@%.0f:', expiry_of(key, ttl))
      local payload = redis.call('DUMP', key)
      if head .. (#payload > 200 and redis.sha1hex(payload) or payload) == ARGV[6 + i] then
        redis.call('UNLINK', key)
        letter = 'c'
      end
    end
  end
  letters[i] = letter
end
return table.concat(letters)
