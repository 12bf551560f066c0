-- ARGV[6] is the largest value to dump, and ARGV[7] the largest that the batch has made no room
-- for; ARGV[8] has a 1 for each key that it has. The answer for a key is its payload; or
-- {expiry time, payload} if it has a TTL; or its size if it is too big; or {letter}.
local limit, small, out = tonumber(ARGV[6]), tonumber(ARGV[7]), {}
for i, key in ipairs(KEYS) do
  local letter, ttl = excluded(key)
  if letter then
    out[i] = {letter}
  else
    local size = redis.call('MEMORY', 'USAGE', key)
    local has_room = size <= small or (size <= limit and ARGV[8]:sub(i, i) == '1')
    -- Five samples can miss one huge element. Under the limit there are few enough to see all.
    if has_room and size > 300 then
      local whole = redis.call('MEMORY', 'USAGE', key, 'SAMPLES', 0)
      has_room, size = whole <= small or (whole <= limit and ARGV[8]:sub(i, i) == '1'), whole
    end
    if not has_room then
      out[i] = size
    elseif ttl < 0 then
      out[i] = redis.call('DUMP', key)
    else
      out[i] = {expiry_of(key, ttl), redis.call('DUMP', key)}
    end
  end
end
return out
