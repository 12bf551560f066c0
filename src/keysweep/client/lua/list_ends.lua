-- Each key has the ranks of an end, or '' if it is no list. Returns its length and that end.
local found = {}
for i, key in ipairs(KEYS) do
  local first, last = ARGV[2 * i - 1], ARGV[2 * i]
  found[i] = first ~= '' and redis.call('TYPE', key).ok == 'list'
    and {redis.call('LLEN', key), redis.call('LRANGE', key, first, last)} or {0, {}}
end
return found
