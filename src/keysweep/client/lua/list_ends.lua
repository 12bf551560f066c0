-- How many entries make an end, and how many to search. Then each key has 1 for its head, -1 for its
-- tail, or '' if it was no list, and two entries. Returns its length, that end, 1 if either is near,
-- and 1 if the outermost entry comes again.
local count, searched, found = tonumber(ARGV[1]), ARGV[2], {}
for i, key in ipairs(KEYS) do
  local side, first, last = unpack(ARGV, 3 * i, 3 * i + 2)
  local at = side == '1' and 0 or -1
  local function finds(entry, rank)
    return redis.call('LPOS', key, entry, 'RANK', rank, 'MAXLEN', searched)
  end
  found[i] = side ~= '' and redis.call('TYPE', key).ok == 'list' and {
    redis.call('LLEN', key),
    redis.call('LRANGE', key, side == '1' and 0 or -count, side == '1' and count - 1 or -1),
    (finds(first, side) or finds(last, side)) and 1 or 0,
    finds(redis.call('LRANGE', key, at, at)[1], 2 * side) and 1 or 0,
  } or {0, {}, 0, 0}
end
return found
