-- Returns the letter of a key that is not selected. Else its type, size, expiry time and length,
-- which is -1 if it cannot be read in pieces.
local key = KEYS[1]
local letter, ttl = excluded(key)
if letter then return letter end
local its_type = redis.call('TYPE', key).ok
-- HSCAN and SSCAN return the whole of a listpack or intset, whatever COUNT says.
local is_whole = not LENGTH[its_type]
  or ((its_type == 'hash' or its_type == 'set') and redis.call('OBJECT', 'ENCODING', key) ~= 'hashtable')
local length = is_whole and -1 or redis.call(LENGTH[its_type], key)
return {its_type, size_of(key), expiry_of(key, ttl), length}
