-- Stores the newest notification for each device and collapse id, and returns the zero-based indices of the keys
-- whose notification is older than the stored one. ARGV[1] is the TTL in seconds. Then each key has two arguments:
-- a hash field, and a 16-byte sort key (due time, notification id).
local superseded = {}

local function is_older(sort_key, other_key)
  local due, high, low = struct.unpack('>dI4I4', sort_key)
  local other_due, other_high, other_low = struct.unpack('>dI4I4', other_key)
  if due ~= other_due then return due < other_due end
  return high < other_high or (high == other_high and low < other_low)
end

for i, key in ipairs(KEYS) do
  local field, sort_key = ARGV[i * 2], ARGV[i * 2 + 1]
  local newest = redis.call('HGET', key, field)
  if newest and is_older(sort_key, newest) then
    superseded[#superseded + 1] = i - 1
  else
    redis.call('HSET', key, field, sort_key)
    redis.call('EXPIRE', key, ARGV[1])
  end
end
return superseded
