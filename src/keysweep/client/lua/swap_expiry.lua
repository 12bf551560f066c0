-- After: conditions clock expiry
-- ARGV[4] is how many milliseconds an expiry time may have shifted. Then come two for each key:
-- the expiry times that it may have, between commas, or '' for any; and the one that it gets.
local slack = tonumber(ARGV[4])

local function is_near(a, b)
  return a == b or (a >= 0 and b >= 0 and math.abs(a - b) <= slack)
end

local function is_among(time, times)
  for each in times:gmatch('[^,]+') do
    if is_near(time, tonumber(each)) then return true end
  end
  return times == ''
end

local letters = {}
for i, key in ipairs(KEYS) do
  local letter, ttl = excluded(key)
  if not letter then
    local old, expected, new = expiry_of(key, ttl), ARGV[3 + 2 * i], tonumber(ARGV[4 + 2 * i])
    if old == new then
      letter = 's'
    elseif not is_among(old, expected) then
      letter = is_near(old, new) and 's' or 'x'
    elseif new >= 0 and new <= now then
      letter = 'l'
    else
      letter = 'c'
      set_expiry(key, new)
    end
  end
  letters[i] = letter
end
return table.concat(letters)
