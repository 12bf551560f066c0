-- After: conditions clock big_types
-- Returns the letter of a key that is not selected. Else its type, size, expiry time and length,
-- which is -1 if it cannot be read in pieces, and a stream's state. A stream with more groups and
-- consumers than ARGV[4] gets only their number. ARGV[4] is -1 if no stream may be read.
local key = KEYS[1]
local letter, ttl = excluded(key)
if letter then return letter end
local its_type = redis.call('TYPE', key).ok
-- HSCAN and SSCAN return the whole of a listpack or intset, whatever COUNT says.
local is_whole = not LENGTH[its_type] or (its_type == 'stream' and ARGV[4] == '-1')
  or ((its_type == 'hash' or its_type == 'set') and redis.call('OBJECT', 'ENCODING', key) ~= 'hashtable')
local length = is_whole and -1 or redis.call(LENGTH[its_type], key)
local state, info = '', {}
if its_type == 'stream' and not is_whole then
  local readers = 0
  for _, group in ipairs(redis.call('XINFO', 'GROUPS', key)) do readers = readers + 1 + group[4] end
  if readers > tonumber(ARGV[4]) then return readers end
  state, info = state_of_stream(key)
end
return {its_type, size_of(key), expiry_of(key, ttl), length, state, info}
