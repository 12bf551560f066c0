-- After: conditions clock batch
-- ARGV[4] is the largest value to dump, and ARGV[5] the length of the longest saved string.
-- ARGV[6] has a 1 for each key that was saved as a dump, or is ''. ARGV[7] has a 1 for each key
-- that must go in one step with the next. Then comes each key's value, or its dump, or the SHA-1 of
-- a long dump; and then each key's expiry time, if any had one.
local saved, limit, longest, dumps = ARGV, tonumber(ARGV[4]), ARGV[5], ARGV[6]
local letters, times = select_all()
local try = redis.pcall

local function fingerprint(key)
  if size_of(key) > limit then return nil end
  local payload = call('DUMP', key)
  return #payload > 200 and redis.sha1hex(payload) or payload
end

for i = 1, total do
  if not letters[i] then
    local time, found = saved[7 + total + i], nil
    if dumps ~= '' and dumps:sub(i, i) == '1' then
      found = fingerprint(keys[i])
    else
      -- One byte more than was saved at most, so it is cheap whatever the key has become.
      found = try('GETRANGE', keys[i], '0', longest)
    end
    if found ~= saved[7 + i] or (times[i] or -1) ~= (time and tonumber(time) or -1) then
      letters[i] = 'x'
    end
  end
end
for first, last in ARGV[7]:gmatch('()1+()') do
  local has_changed
  for i = first, last do has_changed = has_changed or letters[i] == 'x' end
  for i = first, has_changed and last or 0 do letters[i] = letters[i] or 'x' end
end
call_on_others('UNLINK', letters)
if not next(letters) then return string.rep('c', total) end
for i = 1, total do letters[i] = letters[i] or 'c' end
return table.concat(letters)
