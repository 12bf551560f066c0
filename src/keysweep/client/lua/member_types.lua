-- The start of the scripts that work on members of several keys. ARGV[1] is 1 if the server has
-- field TTLs. A member's value is a field's, or a score, or '' in a set.
local call, has_ttls, at, key, type = redis.call, ARGV[1] == '1', 1
local ADD = {hash = 'HSET', set = 'SADD', zset = 'ZADD'}

local function take()
  at = at + 1
  return ARGV[at]
end

-- Each key's arguments begin with its type. Returns the type that it has now.
local function begin(i)
  key, type = KEYS[i], take()
  return call('TYPE', key).ok
end

-- These give false for a member that is not there.
local function value_of(member)
  if type == 'hash' then return call('HGET', key, member) end
  if type == 'zset' then return call('ZMSCORE', key, member)[1] end
  return call('SMISMEMBER', key, member)[1] == 1 and ''
end

local function length_of(member)
  if type ~= 'hash' then return value_of(member) and 0 end
  return call('HEXISTS', key, member) == 1 and call('HSTRLEN', key, member)
end

local function expiry_of_field(member)
  return has_ttls and type == 'hash' and call('HPEXPIRETIME', key, 'FIELDS', '1', member)[1] or -1
end
