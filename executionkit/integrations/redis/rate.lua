-- Correct token counts, pause, and admit, in that order.
--
-- The keys are version 1 of a stored format. Each starts with `executionkit:v1:rate:{NAME}:`, where
-- NAME is percent-encoded. Times are Unix milliseconds.
--   state   Hash: `next`, the time of the next turn; `paused`, the end of a pause; and `tokens`,
--           the sum for the last minute.
--   tokens  Hash: the tokens of each attempt in the last minute.
--   times   Sorted set: the time of each of those attempts.
--   line    See line.lua.

local STATE, TOKENS, TIMES = KEYS[2], KEYS[3], KEYS[4]
local MINUTE = 60000
local SLACK_MS = 50 -- A turn keeps this long, or each trip to Redis would lower the rate.

local stored = redis.call('HMGET', STATE, 'next', 'paused', 'tokens')
local next_turn = math.max(tonumber(stored[1]) or now, now - SLACK_MS)
local paused, tokens = tonumber(stored[2]) or 0, tonumber(stored[3]) or 0
if tokens > 0 and redis.call('EXISTS', TOKENS, TIMES) < 2 then
  redis.call('DEL', TOKENS, TIMES) -- One was evicted, so these tokens would never be taken off.
  tokens = 0
end

local function recount(id, used)
  local counted = redis.call('HGET', TOKENS, id)
  if not counted then
    return -- Its minute has passed.
  end
  tokens = tokens - counted + used
  if used > 0 then
    redis.call('HSET', TOKENS, id, whole(used))
  else
    redis.call('HDEL', TOKENS, id)
    redis.call('ZREM', TIMES, id)
  end
end

-- Milliseconds until there is room for this ask, and for those that stand ahead of it.
local function delay_for(ask)
  local turn, wanted = next_turn, tokens
  for _, other in ipairs(places_ahead()) do
    turn, wanted = turn + ask.interval, wanted + other.tokens
  end
  local delay = math.max(paused - now, ask.interval > 0 and turn - now or 0)
  -- A worst case above the whole allowance goes alone: its true size may well fit.
  if ask.limit > 0 and wanted > 0 and wanted + ask.tokens > ask.limit then
    return math.max(delay, 25) -- Tokens may come back at any moment.
  end
  return delay
end

local place
local function admit(ask)
  if redis.call('HEXISTS', TOKENS, ask.id) == 1 then
    return { GRANTED, 0 }
  end
  local delay = place and MINUTE or delay_for(ask)
  if delay > 0 then
    place = place or { tokens = ask.tokens }
    return { WAIT, math.ceil(delay) }
  end
  next_turn = next_turn + ask.interval
  if ask.limit > 0 then
    tokens = tokens + ask.tokens
    redis.call('HSET', TOKENS, ask.id, whole(ask.tokens))
    redis.call('ZADD', TIMES, whole(now), ask.id)
  end
  move_to_end()
  return { GRANTED, 0 }
end

for _, id in ipairs(redis.call('ZRANGEBYSCORE', TIMES, '-inf', whole(now - MINUTE))) do
  recount(id, 0)
end
for _, note in ipairs(request.notes) do
  if note.pause then
    paused = math.max(paused, now + note.pause)
  else
    recount(note.id, note.used)
  end
end
local verdicts = {}
for i, ask in ipairs(request.asks) do
  verdicts[i] = admit(ask)
end
update_line(place)

redis.call('HSET', STATE,
  'next', string.format('%.3f', next_turn), 'paused', whole(paused), 'tokens', whole(tokens))
for _, key in ipairs({ STATE, TOKENS, TIMES }) do
  redis.call('PEXPIREAT', key, whole(math.max(now, next_turn, paused) + 2 * MINUTE))
end
return { verdicts }
