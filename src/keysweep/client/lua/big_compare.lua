-- After: clock lasts big_types big_temporary
-- Whether the key holds a piece: c if so, else t. ARGV[3] is the value's expiry time, ARGV[4] its
-- length or -1, and ARGV[5] where the piece starts. Its elements follow, as the backup has them.
local call, start = redis.call, tonumber(ARGV[5])
if type == 'stream' or call('TYPE', key).ok ~= type or not lasts(key, ARGV[3]) then return 't' end
if ARGV[4] ~= '-1' and call(LENGTH[type], key) ~= tonumber(ARGV[4]) then return 't' end
local items = type == 'list' and #ARGV > 5 and call('LRANGE', key, start, start + #ARGV - 6)
local holds = {}
function holds.list(at) return items[at - 5] == ARGV[at] end
function holds.set(at) return call('SISMEMBER', key, ARGV[at]) == 1 end
function holds.hash(at) return call('HGET', key, ARGV[at]) == ARGV[at + 1] end
function holds.zset(at) return tonumber(call('ZSCORE', key, ARGV[at])) == tonumber(ARGV[at + 1]) end
function holds.string(at) return call('GETRANGE', key, start, start + #ARGV[at] - 1) == ARGV[at] end
for at = 6, #ARGV, ({zset = 2, hash = 3})[type] or 1 do
  if not holds[type](at) then return 't' end
end
return 'c'
