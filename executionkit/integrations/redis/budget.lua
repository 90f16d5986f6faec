-- Write back, settle, renew, lapse, and then reserve or write off.
-- A spend is {calls, input, output, cached, billionths of a dollar, unpriced tokens}. Confirmed
-- spend has a seventh number, its reasoning tokens, which is stored apart from the others.
--
-- The keys are version 1 of a stored format, which releases 0.1.0 and 0.2.0 can share. A change of
-- meaning needs a new version. Each key starts with `executionkit:v1:budget:{NAME}:PERIOD:`. NAME is
-- percent-encoded, and PERIOD is `all` if there is none. Times are Unix milliseconds, and a spend is
-- stored as six integers with spaces between. A period's keys expire a day after it ends.
--   totals      Hash: the period's `begins` and `ends` (0 with no period), and the spends
--               `confirmed`, `unconfirmed` and `held`. Three more fields may be absent: `reasoning`;
--               `epoch`, an id that changes at each loss; and `earlier`, JSON with the confirmed and
--               unconfirmed spend that was written back for each earlier epoch.
--   leases      Hash: for each lease's id, its spend and then its max_tokens. The spend of a lease
--               that was written off is zero.
--   deadlines   Sorted set: when each lease lapses. A lease that is missing here has lapsed.
--   settled     Sorted set: the ids settled in the last 10 minutes, so that none counts twice.
--   write_offs  Hash: for each recent write-off's id, the spend forgiven and then its expiry time.
--   line        See line.lua.

local TOTALS, LEASES, DEADLINES, SETTLED, WRITE_OFFS = unpack(KEYS, 2)
local HOUR, DAY = 3600000, 86400000
local MEMORY_MS = 600000 -- How long the id of a settlement or a write-off is remembered.
local ZERO = { 0, 0, 0, 0, 0, 0 }

local function read(text)
  local numbers = {}
  for word in string.gmatch(text, '%S+') do
    numbers[#numbers + 1] = tonumber(word)
  end
  return numbers
end

local function write(spend)
  return string.format('%.0f %.0f %.0f %.0f %.0f %.0f', unpack(spend, 1, 6))
end

local function is_zero(spend)
  return math.max(unpack(spend, 1, 6)) == 0
end

local function add(a, b, times)
  local sum = {}
  for i = 1, #a do
    sum[i] = a[i] + (b[i] or 0) * (times or 1)
  end
  return sum
end

-- By how much each number of `a` is above that of `b`.
local function excess(a, b)
  local over = add(a, b, -1)
  for i = 1, #over do
    over[i] = math.max(over[i], 0)
  end
  return over
end

-- What a budget limits: calls, input, output, total tokens, and money.
local function measures(spend)
  return { spend[1], spend[2], spend[3], spend[2] + spend[3], spend[5] }
end

local function period_around_now()
  if request.period == 'all' then
    return 0, 0
  elseif request.period ~= 'month' then
    local length = request.period == 'hour' and HOUR or DAY
    return now - now % length, now - now % length + length
  end
  local first = 0
  for year = 1970, 9999 do
    local leap = year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
    for _, days in ipairs({ 31, leap and 29 or 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31 }) do
      if now < first + days * DAY then
        return first, first + days * DAY
      end
      first = first + days * DAY
    end
  end
end

local stored = redis.call('HMGET', TOTALS,
  'begins', 'ends', 'confirmed', 'unconfirmed', 'held', 'reasoning', 'epoch', 'earlier')
local begins, ends = tonumber(stored[1]), tonumber(stored[2])
local confirmed, unconfirmed, held, changed = { 0, 0, 0, 0, 0, 0, 0 }, ZERO, ZERO, false
local new_epoch = request.process .. '-' .. whole(now)
local epoch, earlier = new_epoch, '{}'
if ends and (ends == 0 or now < ends) then
  confirmed, unconfirmed, held = read(stored[3]), read(stored[4]), read(stored[5])
  confirmed[7], epoch, earlier = tonumber(stored[6]) or 0, stored[7] or '', stored[8] or '{}'
else
  redis.call('DEL', TOTALS, LEASES, DEADLINES) -- A lease ends with the period that it was in.
  begins, ends = period_around_now()
end

-- Each loss ends an epoch. Spend is counted by the epoch in which it was settled, so that what
-- several processes write back counts once, and what was settled after the loss is added to it.
local function by_epoch(current, ended, all_confirmed, all_unconfirmed)
  local spends, own = {}, all_confirmed
  for id, texts in pairs(cjson.decode(ended)) do
    spends[id] = { confirmed = read(texts[1]), unconfirmed = read(texts[2]) }
    own = add(own, spends[id].confirmed, -1)
  end
  spends[current] = { confirmed = own, unconfirmed = all_unconfirmed }
  return spends
end

-- Adds the spend that the process has seen and Redis lacks. Gives whether anything was lost.
local function write_back_spend(seen)
  local ours = by_epoch(epoch, earlier, confirmed, unconfirmed)
  local is_lost, has_gone_back = seen.epoch ~= epoch and not is_zero(seen.held), false
  for id, theirs in pairs(by_epoch(seen.epoch, seen.earlier, seen.confirmed, seen.unconfirmed)) do
    local known = ours[id] or { confirmed = add(confirmed, confirmed, -1), unconfirmed = ZERO }
    local lost = excess(theirs.confirmed, known.confirmed)
    local unsure = excess(theirs.unconfirmed, known.unconfirmed)
    -- Within an epoch, a write-off or a late settlement lowers unconfirmed spend too.
    if not is_zero(lost) or (id ~= epoch and not is_zero(unsure)) then
      confirmed = add(confirmed, lost)
      unconfirmed = id == seen.epoch and add(unconfirmed, unsure) or unconfirmed
      ours[id] = { confirmed = add(known.confirmed, lost), unconfirmed = add(known.unconfirmed, unsure) }
      is_lost, has_gone_back = true, has_gone_back or id == epoch
    end
  end
  if is_lost then
    epoch = has_gone_back and new_epoch or epoch
    local ended = {}
    for id, each in pairs(ours) do
      local texts = { write(each.confirmed) .. ' ' .. whole(each.confirmed[7]), write(each.unconfirmed) }
      ended[id] = id ~= epoch and texts or nil
    end
    earlier = cjson.encode(ended)
  end
  return is_lost
end

local function is_forgotten(lease)
  return lease.granted >= begins and redis.call('HEXISTS', LEASES, lease.id) == 0
    and not redis.call('ZSCORE', SETTLED, lease.id)
end

local function hold(id, need, max_tokens, lease_ms)
  redis.call('HSET', LEASES, id, write(need) .. ' ' .. whole(max_tokens))
  redis.call('ZADD', DEADLINES, whole(now + lease_ms), id)
  held, changed = add(held, need), true
end

-- Redis evicts one key at a time. Without both of these, no hold could ever be taken off.
local is_evicted = not is_zero(held) and redis.call('EXISTS', LEASES, DEADLINES) < 2
local is_lost = request.seen and request.seen.ends == ends and write_back_spend(request.seen)
if is_lost or is_evicted or (request.newest and is_forgotten(request.newest)) then
  if not request.leases then
    return {} -- Nothing is stored yet. The process asks again, with all its leases.
  end
  if is_evicted then
    redis.call('DEL', LEASES, DEADLINES)
    held, unconfirmed = ZERO, add(unconfirmed, held)
  end
  for _, lease in ipairs(request.leases) do
    if is_forgotten(lease) then
      unconfirmed = is_evicted and excess(unconfirmed, lease.need) or unconfirmed
      hold(lease.id, lease.need, lease.max_tokens, lease.lease_ms)
    end
  end
  changed = true
end

local function settle(note)
  if redis.call('ZADD', SETTLED, 'NX', whole(now + MEMORY_MS), note.id) == 0 then
    return
  end
  local lease = redis.call('HGET', LEASES, note.id)
  if lease then
    redis.call('HDEL', LEASES, note.id)
    if redis.call('ZREM', DEADLINES, note.id) == 1 then
      held = add(held, read(lease), -1)
    else
      unconfirmed = excess(unconfirmed, read(lease)) -- It had lapsed, and its true cost is now known.
    end
  elseif note.granted <= math.max(begins - 1, now - MEMORY_MS) then
    return -- Never granted, of an earlier period, or settled before and since forgotten.
  end -- Otherwise Redis lost the lease in a crash, and the spend still counts.
  confirmed, unconfirmed = add(confirmed, note.confirmed), add(unconfirmed, note.unconfirmed)
  changed = true
end

local function lapse()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', DEADLINES, '-inf', whole(now))) do
    local lease = read(redis.call('HGET', LEASES, id))
    held, unconfirmed, changed = add(held, lease, -1), add(unconfirmed, lease), true
    redis.call('ZREM', DEADLINES, id)
  end
end

-- Fit max_tokens to settled spend alone. Gives 0 and the measure if not one token fits.
local function clamp(ask, spent)
  local used, fixed, each = measures(spent), measures(ask.fixed), measures(ask.per_token)
  local most = ask.max_tokens
  for i, limit in ipairs(ask.limits) do
    local room = limit - used[i] - fixed[i]
    if limit >= 0 and room < each[i] then
      return 0, i - 1
    elseif limit >= 0 and each[i] > 0 then
      most = math.min(most, math.floor(room / each[i]))
    end
  end
  return most
end

local function fits(ask, spend)
  local after = measures(spend)
  for i, limit in ipairs(ask.limits) do
    if limit >= 0 and after[i] > limit then
      return false
    end
  end
  return true
end

local function sum_of(ids)
  local sum = ZERO
  for id in pairs(ids) do
    if redis.call('ZSCORE', DEADLINES, id) then
      sum = add(sum, read(redis.call('HGET', LEASES, id)))
    end
  end
  return sum
end

local function merge(ids, more)
  for id in pairs(more or {}) do
    ids[id] = 1
  end
  return ids
end

-- An ask's `stalls` are leases that cannot end before it does. Such an ask goes first.
local place
local function is_stuck(ask, wanted)
  local stalled = merge(merge({}, ask.stalls), place and place.stalls)
  for _, other in ipairs(others) do
    merge(stalled, other.stalls)
  end
  return not fits(ask, add(wanted, sum_of(ask.stalls))) or sum_of(stalled)[1] >= held[1]
end

local function reserve(ask)
  local lease = redis.call('HGET', LEASES, ask.id)
  if lease and not is_zero(read(lease)) then -- One that was written off must find room again.
    return { GRANTED, read(lease)[7] }
  elseif redis.call('ZSCORE', SETTLED, ask.id) then
    return { STUCK, 0 } -- Its caller gave it up while it was on the way.
  elseif place and not ask.stalls then
    return { WAIT, 0 }
  end
  local spent = add(confirmed, unconfirmed)
  local most, measure = clamp(ask, spent)
  if most == 0 then
    return { EXHAUSTED, measure }
  end
  local need = add(ask.fixed, ask.per_token, most)
  local after = add(add(spent, need), held)
  for _, other in ipairs(ask.stalls and {} or places_ahead()) do
    after = add(after, read(other.need)) -- Pass only if that leaves room for those ahead.
  end
  if fits(ask, after) then
    hold(ask.id, need, most, ask.lease_ms)
    move_to_end()
    return { GRANTED, most }
  elseif ask.stalls and is_stuck(ask, add(spent, need)) then
    return { STUCK, 0 }
  end
  place = place or { need = write(need), stalls = {} }
  merge(place.stalls, ask.stalls)
  return { WAIT, 0 }
end

-- Gives the spend that it forgave. A request that is sent again gets its first answer.
local function write_off(ask)
  local answer = redis.call('HGET', WRITE_OFFS, ask.id)
  if answer then
    return { GRANTED, { unpack(read(answer), 1, 6) } }
  elseif redis.call('ZSCORE', SETTLED, ask.id) then
    return { GRANTED, ZERO } -- Its caller gave it up while it was on the way.
  end
  for _, id in ipairs(redis.call('HKEYS', WRITE_OFFS)) do
    if read(redis.call('HGET', WRITE_OFFS, id))[7] < now then
      redis.call('HDEL', WRITE_OFFS, id)
    end
  end
  -- A lapsed lease stays, with no spend. If it is settled later, by this release or an earlier
  -- one, nothing is taken off for it and its true cost is added.
  for _, id in ipairs(redis.call('HKEYS', LEASES)) do
    if not redis.call('ZSCORE', DEADLINES, id) then
      local max_tokens = read(redis.call('HGET', LEASES, id))[7]
      redis.call('HSET', LEASES, id, write(ZERO) .. ' ' .. whole(max_tokens))
    end
  end
  local forgiven = unconfirmed
  unconfirmed, changed = ZERO, changed or not is_zero(forgiven)
  redis.call('HSET', WRITE_OFFS, ask.id, write(forgiven) .. ' ' .. whole(now + MEMORY_MS))
  if ends > 0 then
    redis.call('PEXPIREAT', WRITE_OFFS, whole(ends + DAY))
  end
  return { GRANTED, forgiven }
end

if #request.notes > 0 then
  redis.call('ZREMRANGEBYSCORE', SETTLED, '-inf', whole(now - 1))
  for _, note in ipairs(request.notes) do
    if note.keep_ms then -- A vendor batch has it, and a later process may settle it.
      redis.call('ZADD', DEADLINES, 'XX', whole(now + note.keep_ms), note.id)
    else
      settle(note)
    end
  end
  redis.call('PEXPIRE', SETTLED, MEMORY_MS)
end
for id, lease_ms in pairs(request.renew) do
  redis.call('ZADD', DEADLINES, 'XX', whole(now + lease_ms), id)
end
lapse()
local verdicts = {}
for i, ask in ipairs(request.asks) do
  if ask.write_off then
    verdicts[i] = write_off(ask)
  else
    verdicts[i] = ask.fixed and reserve(ask) or { GRANTED, 0 } -- With no claim, it only reads.
  end
end
update_line(place)

if changed then
  redis.call('HSET', TOTALS, 'begins', whole(begins), 'ends', whole(ends),
    'confirmed', write(confirmed), 'unconfirmed', write(unconfirmed), 'held', write(held))
  if confirmed[7] > 0 then
    redis.call('HSET', TOTALS, 'reasoning', whole(confirmed[7]))
  end
  if epoch == new_epoch or is_lost then
    redis.call('HSET', TOTALS, 'epoch', epoch, 'earlier', earlier)
  end
  for _, key in ipairs(ends > 0 and { TOTALS, LEASES, DEADLINES } or {}) do
    redis.call('PEXPIREAT', key, whole(ends + DAY))
  end
end
return { verdicts, now, ends, confirmed, unconfirmed, held, epoch, earlier }
