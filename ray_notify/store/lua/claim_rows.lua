-- Claims each key for the owner ARGV[1], whose dispatcher epoch is ARGV[2], for ARGV[3] milliseconds.
-- Returns the zero-based indices of the keys that it now owns. An owner's name begins with its epoch.
local owner, epoch, claimed = ARGV[1], tonumber(ARGV[2]), {}
for index, key in ipairs(KEYS) do
  local current = redis.call('GET', key)
  -- The owner's own claim counts as won, because the client repeats a call whose reply was lost.
  if not current or current == owner or tonumber(string.match(current, '^%d+')) < epoch then
    redis.call('SET', key, owner, 'PX', ARGV[3])
    claimed[#claimed + 1] = index - 1
  end
end
return claimed
