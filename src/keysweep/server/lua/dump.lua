-- ARGV[6] is the largest value to dump. Returns letter, deadline, payload for each key; in place
-- of the payload of one that is too big (b), its size.
local limit, out = tonumber(ARGV[6]), {}
for i, key in ipairs(KEYS) do
  local letter, ttl = excluded(key)
  local deadline, payload = 0, 0
  if not letter then
    local size = redis.call('MEMORY', 'USAGE', key)
    -- Five samples can miss one huge element. Under the limit there are few enough to see all.
    if size > 300 and size <= limit then size = redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0) end
    if size > limit then
      letter, payload = 'b', size
    else
      letter, deadline, payload = 'c', deadline_of(key, ttl), redis.call('DUMP', key)
    end
  end
  out[3 * i - 2], out[3 * i - 1], out[3 * i] = letter, deadline, payload
end
return out
