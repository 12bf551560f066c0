-- After: conditions trim_due
-- For each key that is selected: its state, its bytes, and the score of the oldest member that
-- would stay or a stream's last id. Else a letter.
local found = {}
for i, key in ipairs(KEYS) do
  found[i] = has_filters and excluded(key)
  if not found[i] then
    local state, size, edge = state_of(key), 0, false
    local type, length, due = unpack(state)
    if due > 0 then size = tonumber(redis.pcall('MEMORY', 'USAGE', key)) or 0 end
    if due > 0 and type == 'stream' then
      edge = call('XREVRANGE', key, '+', '-', 'COUNT', 1)[1][1]
    elseif due > 0 and type == 'zset' and due < length then
      edge = score_at(key, are_highest and -due - 1 or due)
    end
    found[i] = {state, size, edge}
  end
end
return found
