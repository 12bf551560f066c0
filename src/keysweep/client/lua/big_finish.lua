-- After: conditions clock big_types
-- Runs before EXEC, so WATCH vouches for the value. ARGV[4] to [6] are the type, length and expiry
-- time that were saved, ARGV[7] is 1 to unlink the key, and ARGV[8] is a stream's state.
local key = KEYS[1]
-- Had the ACL just taken MULTI away, this would be running with no guard.
if redis.acl_check_cmd and not redis.acl_check_cmd('MULTI') then return 'x' end
local letter, ttl = excluded(key)
if letter then return letter end
if redis.call('TYPE', key).ok ~= ARGV[4]
  or redis.call(LENGTH[ARGV[4]], key) ~= tonumber(ARGV[5])
  or expiry_of(key, ttl) ~= tonumber(ARGV[6])
  or (ARGV[4] == 'stream' and state_of_stream(key) ~= ARGV[8])
then return 'x' end
if ARGV[7] == '1' then redis.call('UNLINK', key) end
return 'c'
