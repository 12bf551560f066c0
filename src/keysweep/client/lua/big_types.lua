-- The types that can be read and written in pieces, with the command that gives their length.
local LENGTH = {
  string = 'STRLEN', hash = 'HLEN', set = 'SCARD', zset = 'ZCARD', list = 'LLEN', stream = 'XLEN',
}

-- A digest of a stream's groups, whose changes WATCH does not see, and then XINFO's reply. A
-- consumer that polls and gets nothing has changed nothing.
local function state_of_stream(key)
  local function forget_polls(list)
    for i, item in ipairs(list) do
      if type(item) == 'table' then forget_polls(item) end
      if item == 'seen-time' and i % 2 == 1 then list[i + 1] = 0 end
    end
  end
  local info = redis.call('XINFO', 'STREAM', key, 'FULL', 'COUNT', '1')
  forget_polls(info)
  return redis.sha1hex(cmsgpack.pack(info)), info
end
