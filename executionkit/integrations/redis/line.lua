-- The start of both scripts: the request, the server's clock, and the line of waiting processes.
-- Each script may be run twice with one request, since a reply can be lost.

local GRANTED, WAIT, EXHAUSTED, STUCK = 1, 2, 3, 4
local PLACE_MS = 2000 -- A process that stops asking loses its place after this long.

local request = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Lua's own conversion keeps only 14 digits.
local function whole(number)
  return string.format('%.0f', number)
end

-- KEYS[1] holds one place for each waiting process, which stands for its oldest waiting call.
-- It is the hash `line`. A place is JSON: when the process came (`since`), when it last asked
-- (`seen`), and what it needs (`need` and `stalls` for a budget, or `tokens` for a rate limit).
local others, since = {}, now
local places = redis.call('HGETALL', KEYS[1])
for i = 1, #places, 2 do
  local place = cjson.decode(places[i + 1])
  if place.seen + PLACE_MS < now then
    redis.call('HDEL', KEYS[1], places[i])
  elseif places[i] == request.process then
    since = place.since
  else
    place.process = places[i]
    others[#others + 1] = place
  end
end

local function places_ahead()
  local ahead = {}
  for _, place in ipairs(others) do
    if place.since < since or (place.since == since and place.process < request.process) then
      ahead[#ahead + 1] = place
    end
  end
  return ahead
end

local function move_to_end()
  since = now + 1
end

-- With no place, leave the line.
local function update_line(place)
  if place then
    place.since, place.seen = since, now
    redis.call('HSET', KEYS[1], request.process, cjson.encode(place))
    redis.call('PEXPIRE', KEYS[1], 2 * PLACE_MS)
  elseif #places > 0 then
    redis.call('HDEL', KEYS[1], request.process)
  end
end

