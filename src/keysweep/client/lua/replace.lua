-- After: clock
-- For each key, ARGV has its expiry time or -1, a number of arguments, and that command. With an
-- expiry time in the past, the command would only delete the key that is there now.
-- Returns for each key l if it is too late, or else the command's reply.
local replies, at = {}, 1
for i = 1, #KEYS do
  local expiry, last = tonumber(ARGV[at]), at + 1 + ARGV[at + 1]
  local reply = expiry >= 0 and expiry <= now and 'l' or redis.pcall(unpack(ARGV, at + 2, last))
  if reply.err and not (reply.err:find('payload version') or reply.err:find('Bad data')) then
    return reply
  end
  replies[i], at = reply, last + 1
end
return replies
