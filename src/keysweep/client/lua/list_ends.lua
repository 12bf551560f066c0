-- How many entries make an end, and how many to search. Then each key has 1 for its head, -1 for its
-- tail, or '' if it was no list, and an entry. Returns its length, that end, 1 if the entry is near,
-- and 1 if the outermost entry comes again.
local count, searched, found = tonumber(ARGV[1]), ARGV[2], {}
for i, key in ipairs(KEYS) do
  local side, entry = ARGV[2 * i + 1], ARGV[2 * i + 2]
  local at = side == '1' and 0 or -1
  found[i] = side ~= '' and redis.call('TYPE', key).ok == 'list' and {
    redis.call('LLEN', key),
    redis.call('LRANGE', key, side == '1' and 0 or -count, side == '1' and count - 1 or -1),
    redis.call('LPOS', key, entry, 'RANK', side, 'MAXLEN', searched) and 1 or 0,
    redis.call('LPOS', key, redis.call('LRANGE', key, at, at)[1],
      'RANK', 2 * side, 'MAXLEN', searched) and 1 or 0,
  } or {0, {}, 0, 0}
end
return found
