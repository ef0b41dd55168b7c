-- Appends to each list. ARGV has two values for each: its TTL in seconds, and the packed sent keys to append.
for index, key in ipairs(KEYS) do
  redis.call('RPUSH', key, ARGV[index * 2])
  redis.call('EXPIRE', key, ARGV[index * 2 - 1])
end
