-- After: big_temporary
-- For a string, ARGV[3] is an offset and ARGV[4] the bytes. For a collection, ARGV[3] says how many
-- arguments follow for its command. After those come fields, each with its expiry time.
-- A stream has the steps of docs/formats.md, each after the number of its words.
if redis.call('PEXPIRE', temporary, ttl_ms) == 0 then return 'x' end
if type == 'string' then
  redis.call('SETRANGE', temporary, ARGV[3], ARGV[4])
  return 'c'
end
if type == 'stream' then
  local call, steps, at = redis.call, {}, 3
  -- An older server has no XNACK, and no counters.
  local function fails(...) return redis.pcall(...).err end
  function steps.g(group) call('XGROUP', 'CREATE', temporary, group, '0') end
  function steps.c(...) call('XGROUP', 'CREATECONSUMER', temporary, ...) end
  function steps.e(...) call('XADD', temporary, ...) end
  function steps.p(id, group, consumer, since, count)
    if since == '' then
      local nacked = redis.pcall('XNACK', temporary, group, 'FAIL', 'IDS', '1', id, 'RETRYCOUNT', count, 'FORCE')
      if nacked == 1 then return end
      since = '0'
    end
    call('XCLAIM', temporary, group, consumer, '0', id, 'TIME', since, 'RETRYCOUNT', count, 'FORCE', 'JUSTID')
  end
  function steps.d(id) -- XDEL would count as a gap in the stream, which hides a group's lag
    if call('XLEN', temporary) == 1 then return call('XTRIM', temporary, 'MAXLEN', '0') end
    call('XDEL', temporary, id)
  end
  function steps.s(id, added, deleted)
    if not added or fails('XSETID', temporary, id, 'ENTRIESADDED', added, 'MAXDELETEDID', deleted) then
      call('XSETID', temporary, id)
    end
  end
  function steps.r(group, id, read)
    if fails('XGROUP', 'SETID', temporary, group, id, 'ENTRIESREAD', read) then
      call('XGROUP', 'SETID', temporary, group, id)
    end
  end
  while at <= #ARGV do
    steps[ARGV[at + 1]](unpack(ARGV, at + 2, at + ARGV[at]))
    at = at + ARGV[at] + 1
  end
  return 'c'
end
local last = 3 + ARGV[3]
-- Redis 6.2.6 crashes on a call with about 8,000 arguments.
for first = 4, last, 1000 do
  redis.call(ADD[type], temporary, unpack(ARGV, first, math.min(first + 999, last)))
end
for i = last + 1, #ARGV, 2 do
  redis.call('HPEXPIREAT', temporary, ARGV[i + 1], 'FIELDS', '1', ARGV[i])
end
return 'c'
