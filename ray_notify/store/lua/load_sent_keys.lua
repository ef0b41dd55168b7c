-- Returns each list of packed sent keys as one string, and sets its TTL to the matching ARGV, in seconds.
local lists = {}
for index, key in ipairs(KEYS) do
  redis.call('EXPIRE', key, ARGV[index])
  lists[index] = table.concat(redis.call('LRANGE', key, 0, -1))
end
return lists
