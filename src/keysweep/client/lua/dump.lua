-- After: conditions clock batch
-- ARGV[4] is the largest value to dump, and ARGV[5] the largest that the batch has made no room
-- for; ARGV[6] is 1 if small strings may be read with MGET; ARGV[7] has a 1 for each key that the
-- batch has room for. Returns an answer for each key, and their expiry times if any has one. An
-- answer is a string's value, {'d', the dump}, {'b', the size of what is too big} or {letter}.
local limit, small, may_get, room = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6] == '1', ARGV[7]
local letters, times = select_all()
local unusual = {}

local function fits(i, size)
  return size <= small or (size <= limit and room:sub(i, i) == '1')
end

for i = 1, total do
  if letters[i] then
    unusual[i] = {letters[i]}
  else
    local size = size_of(keys[i])
    -- Samples can miss one huge element, whose DUMP would stall the server. Under the limit there
    -- are few enough to see all.
    if size > small and fits(i, size) then size = call('MEMORY', 'USAGE', keys[i], 'SAMPLES', '0') end
    if size > small or not may_get then
      unusual[i] = fits(i, size) and {'d', call('DUMP', keys[i])} or {'b', size}
    end
  end
end

-- MGET costs a fraction of DUMP, and answers nil for a key that is not a string.
local replies = call_on_others('MGET', unusual)
local answers = #replies == 1 and not next(unusual) and replies[1] or {}
local values, reply, at = replies[1], 1, 0
for i = 1, total do
  if unusual[i] then
    answers[i] = unusual[i]
  else
    if at == 1000 then values, reply, at = replies[reply + 1], reply + 1, 0 end
    at = at + 1
    answers[i] = values[at] or {'d', call('DUMP', keys[i])}
  end
end
for i = 1, next(times) and total or 0 do times[i] = times[i] or -1 end
return {answers, times}
