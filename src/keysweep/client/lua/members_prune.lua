-- Removing members with no backup. ARGV has the number of keys with members; the bytes that a
-- member's key has before and after it, or '' with no template; and the open range that a score
-- must be in, or ''. Each key has its type and a count. That many of the other KEYS follow, or with
-- no template that many members. Returns for each key how many were selected, and removed.
local REMOVE = {hash = 'HDEL', set = 'SREM', zset = 'ZREM'}
local call, keys, count, results = redis.call, KEYS, tonumber(ARGV[1]), {}
local before, after = tonumber(ARGV[2]), tonumber(ARGV[3])
local above, below, at, other = tonumber(ARGV[4]), tonumber(ARGV[5]), 5, count

for i = 1, count do
  local key, type, members = keys[i], ARGV[at + 1], tonumber(ARGV[at + 2])
  local is_same_type, selected, n, removed = call('TYPE', key).ok == type, {}, 0, 0
  at = at + 2
  for j = 1, is_same_type and members or 0 do
    local member
    if not before then
      member = ARGV[at + j]
    elseif call('EXISTS', keys[other + j]) == 0 then
      member = keys[other + j]:sub(1 + before, -1 - after)
    end
    local score = member and above and tonumber(call('ZMSCORE', key, member)[1] or '')
    if member and (not score or (above < score and score < below)) then
      n = n + 1
      selected[n] = member
    end
  end
  if before then other = other + members else at = at + members end
  for first = 1, n, 1000 do -- Redis 6.2.6 crashes on about 8,000
    removed = removed + call(REMOVE[type], key, unpack(selected, first, math.min(first + 999, n)))
  end
  results[2 * i - 1], results[2 * i] = n, removed
end
return results
