-- Removes charges made by charge.lua, which describes the format. ARGV[1] is the key prefix. Then each rule has two
-- arguments: its name and its entries.
for argument = 2, #ARGV, 2 do
  local entries = ARGV[argument + 1]
  for offset = 1, #entries, 16 do
    local key = ARGV[1] .. ARGV[argument] .. ':' .. string.sub(entries, offset + 9, offset + 15)
    local field = string.sub(entries, offset + 8, offset + 8)
    local history = redis.call('HGET', key, field) or ''
    local id_start, id_end = string.find(history, string.sub(entries, offset, offset + 7), 1, true)
    if id_start and #history == 12 then
      redis.call('HDEL', key, field)
    elseif id_start then
      redis.call('HSET', key, field, string.sub(history, 1, id_start - 1) .. string.sub(history, id_end + 5))
    end
  end
end
