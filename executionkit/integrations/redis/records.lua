-- One step of a transaction on a ledger's records. It gives nil unless the caller has the lock.
-- An address is the name of a hash, a tab, and a field. ledger/_records.py describes the hashes.
-- The keys `lock`, `latest` and `alive OWNER` have the same prefix, and hold no spend.

local request = cjson.decode(ARGV[1])
local LOCK = KEYS[1]
local PREFIX = string.sub(LOCK, 1, -#'lock' - 1)

local function split(address)
  local tab = string.find(address, '\t', 1, true)
  return PREFIX .. string.sub(address, 1, tab - 1), string.sub(address, tab + 1)
end

-- The lock expires, and this does not. So a slow transaction goes on unless another has begun.
local LATEST = PREFIX .. 'latest'

if request.step == 'begin' then
  redis.call('SET', PREFIX .. 'alive ' .. request.owner, 1, 'PX', request.alive_ms)
  local holder = redis.call('GET', LOCK)
  -- A process may take over its own lock, which is left when an answer is lost.
  if holder and string.sub(holder, 1, #request.owner) ~= request.owner then
    return nil
  end
  redis.call('SET', LOCK, request.token, 'PX', request.lock_ms)
  redis.call('SET', LATEST, request.token)
elseif redis.call('GET', LATEST) ~= request.token then
  return nil
end

local found = {}
if request.step == 'scan' then
  local group, cursor, pattern, count = unpack(request.items)
  return redis.call('HSCAN', PREFIX .. group, cursor, 'MATCH', pattern, 'COUNT', count)
elseif request.step == 'dead' then
  for _, owner in ipairs(request.items) do
    if redis.call('EXISTS', PREFIX .. 'alive ' .. owner) == 0 then
      found[#found + 1] = owner
    end
  end
elseif request.step == 'commit' then
  redis.call('DEL', LOCK, LATEST)
  for _, change in ipairs(request.items) do
    local key, field = split(change[1])
    if change[2] == '' then
      redis.call('HDEL', key, field)
    else
      redis.call('HSET', key, field, change[2])
    end
  end
else
  for i, address in ipairs(request.items) do
    found[i] = redis.call('HGET', split(address)) or ''
  end
end
return found
