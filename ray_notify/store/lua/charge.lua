-- Counts notifications against rolling limits. Returns three values for each notification that is over a limit: its
-- id, the index of the rule, and the seconds until the rule allows it.
--
-- ARGV[1] is the key prefix, and ARGV[2] the Unix time.
-- If ARGV[3] is '1' and the counts have not been rebuilt since Redis lost them, the script returns false.
-- If ARGV[4] is '1', nothing is written.
-- Then each rule has three arguments: its name, [[max_count, window], ...], and its 16-byte entries.
--
-- An entry is a notification id (8 bytes), a hash field (1 byte) and the suffix of the hash's key (7 bytes).
-- A field's value has 12 bytes (id, time) for each charged notification, oldest first. Because it holds the ids,
-- charging a notification again changes nothing.
local prefix, now = ARGV[1], tonumber(ARGV[2])
if ARGV[3] == '1' and redis.call('EXISTS', prefix .. 'trusted') == 0 then return false end

local sub, find, unpack_struct = string.sub, string.find, struct.unpack
local timestamp = struct.pack('<I4', now + 1)
local rejected_ids, result = {}, {}

-- A limit is reached if the charge that is max_count from the end of the history is still inside the window.
local function get_delay(history, limits)
  local delay = 0
  for i = 1, #limits do
    local offset = #history - limits[i][1] * 12
    if offset >= 0 then delay = math.max(delay, unpack_struct('<I4', history, offset + 9) + limits[i][2] - now) end
  end
  return delay
end

for argument = 5, #ARGV, 3 do
  local name, limits, entries, window = ARGV[argument], cjson.decode(ARGV[argument + 1]), ARGV[argument + 2], 0
  for _, limit in ipairs(limits) do window = math.max(window, limit[2]) end
  local window_start, ttl, offset = now - window, tostring(window + 2), 1
  while offset < #entries do
    -- Consecutive entries of one hash share one read and one write.
    local key_suffix, first_offset, fields, field_count = sub(entries, offset + 9, offset + 15), offset, {}, 0
    repeat
      field_count = field_count + 1
      fields[field_count] = sub(entries, offset + 8, offset + 8)
      offset = offset + 16
    until field_count == 256 or sub(entries, offset + 9, offset + 15) ~= key_suffix

    local key = prefix .. name .. ':' .. key_suffix
    local stored, updated, writes, write_count = redis.call('HMGET', key, unpack(fields)), {}, {}, 0
    for i = 1, field_count do
      local field, id = fields[i], sub(entries, first_offset + i * 16 - 16, first_offset + i * 16 - 9)
      local history = updated[field] or stored[i] or ''
      if not rejected_ids[id] and not find(history, id, 1, true) then
        local delay = get_delay(history, limits)
        if delay > 0 then
          rejected_ids[id] = true
          result[#result + 1] = id
          result[#result + 1] = (argument - 5) / 3
          result[#result + 1] = delay
        else
          local start = 1
          while start < #history and unpack_struct('<I4', history, start + 8) <= window_start do start = start + 12 end
          local value = (start == 1 and history or sub(history, start)) .. id .. timestamp
          updated[field], writes[write_count + 1], writes[write_count + 2] = value, field, value
          write_count = write_count + 2
        end
      end
    end
    if write_count > 0 and ARGV[4] == '0' then
      redis.call('HSET', key, unpack(writes))
      redis.call('EXPIRE', key, ttl)
    end
  end
end
return result
