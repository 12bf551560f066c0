local letters = {}
for i, key in ipairs(KEYS) do
  letters[i] = excluded(key) or (redis.call('UNLINK', key) == 1 and 'c' or 'g')
end
return table.concat(letters)
