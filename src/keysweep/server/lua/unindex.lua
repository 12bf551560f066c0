-- Takes the other KEYS out of the index KEYS[1] with the command ARGV[1], unless they exist again.
for i = 2, #KEYS do
  if redis.call('EXISTS', KEYS[i]) == 0 then redis.call(ARGV[1], KEYS[1], KEYS[i]) end
end
return 0
