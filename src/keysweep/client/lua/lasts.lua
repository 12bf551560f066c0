-- Whether a key lives until an expiry time, or for ever if that is -1. MIGRATE can shift it a bit.
local function lasts(key, expiry)
  local own = expiry_of(key, redis.call('PTTL', key))
  return own < 0 or (expiry ~= '-1' and own >= expiry - 1000)
end
