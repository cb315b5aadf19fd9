-- Atomic steps of the ledger; ledger.py is the same arithmetic, and one test suite holds both to it.
-- KEYS: for each step its accounts, then its lane if it has a number, then its run and the marks if it has a record.
-- ARGV: for each step [[action, number, lifetime, amounts, repeat, hold, record], accounts, known], where
--   hold is [id, amounts, least, lease], and record is [text, mark, the marks' lifetime];
--   an account is [born, version, limits, repeats, shadow, window];
--   known has [tally, repeats, holds] for each, as the caller last saw it, once a reply of 0 has asked for that.
local LAYOUT = 2
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local DAY = 86400000
local LENGTHS = {minute = 60000, hour = 3600000, day = DAY}
local HOLD = 'hold:'

local function end_of(window)
  if type(window) == 'number' then return now + window end
  if LENGTHS[window] then return now - now % LENGTHS[window] + LENGTHS[window] end
  local ends, year = 0, 1970
  while true do
    local leap = year % 4 == 0 and (year % 100 ~= 0 or year % 400 == 0)
    for _, days in ipairs({31, leap and 29 or 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31}) do
      ends = ends + days * DAY
      if ends > now then return ends end
    end
    year = year + 1
  end
end

-- cjson keeps 14 digits, so larger amounts are stored as strings. Arithmetic turns them back.
local function exact(n)
  return (n < 1e14 and n > -1e14) and n or string.format('%.0f', n)
end

local function add(counts, more, sign, floor)
  for counter, n in pairs(more) do
    counts[counter] = exact(math.max(floor or -math.huge, (counts[counter] or 0) + sign * n))
  end
  return counts
end

-- What is empty is left out of a stored tally.
local function whole(tally)
  tally.born, tally.version, tally.ends = tally.born or 0, tally.version or 0, tally.ends or 0
  tally.held, tally.excused, tally.lost = tally.held or {}, tally.excused or {}, tally.lost or {}
  return tally
end

local function encode(tally)
  for counter, n in pairs(tally.held) do
    if n == 0 then tally.held[counter] = nil end
  end
  for _, name in ipairs({'held', 'excused', 'lost'}) do
    if not next(tally[name]) then tally[name] = nil end
  end
  return cjson.encode(tally)
end

-- A hold is [amounts, lease, epoch, charged], in a field of its own.
local function get_hold(account, id)
  local text = redis.call('HGET', account.key, HOLD .. id)
  return text and cjson.decode(text)
end

local function put_hold(account, id, held)
  redis.call('HSET', account.key, HOLD .. id, cjson.encode(held))
  account.tally.due, account.changed = math.min(account.tally.due or held[2], held[2]), true
end

local function is_current(account, held)
  return held[3] == (account.tally.epoch or 0)
end

local function release(account, id, held)
  if is_current(account, held) and not held[4] then add(account.tally.held, held[1], -1, 0) end
  redis.call('HDEL', account.key, HOLD .. id)
end

local function take(account, id, amounts, lease, epoch)
  local held = {add({}, amounts, 1), lease, epoch or account.tally.epoch or 0, false}
  if is_current(account, held) then add(account.tally.held, amounts, 1) end
  put_hold(account, id, held)
end

-- Layout 1 kept the holds inside the tally.
local function migrate(account, lifetime)
  local tally = account.tally
  for id, amounts in pairs(tally.holds or {}) do
    put_hold(account, id, {amounts, (tally.leases or {})[id] or now, 0, false})
  end
  for id, amounts in pairs(tally.gone or {}) do
    put_hold(account, id, {amounts, now + lifetime, next(amounts) and 0 or -1, true})
  end
  tally.holds, tally.leases, tally.gone, account.changed = nil, nil, nil, true
end

local function restore(account, seen, repeats, holds, lease)
  local tally, born = account.tally, string.format('%.0f', seen.born)
  tally.version, account.changed = math.max(tally.version, seen.version), true
  if account.window then
    if seen.ends <= now then return end
    if tally.ends <= now then tally.used, tally.ends = {}, seen.ends end
  end
  local reborn = tally.born ~= seen.born
  local had = reborn and (tally.lost[born] or {}) or tally.used
  for counter, n in pairs(seen.used) do
    local missing = n - (had[counter] or 0)
    if missing > 0 then
      add(tally.used, {[counter] = missing}, 1)
      had[counter] = exact(n)
    end
  end
  if reborn then tally.lost[born] = had end
  for id, amounts in pairs(holds) do
    if not get_hold(account, id) then take(account, id, amounts, now + lease) end
  end
  for each, n in pairs(repeats) do
    redis.call('HSET', account.key, each, math.max(n, tonumber(redis.call('HGET', account.key, each)) or 0))
  end
end

local function roll(account)
  local tally = account.tally
  if account.window and tally.ends ~= 0 and tally.ends <= now then
    tally.used, tally.held, tally.excused, tally.lost = {}, {}, {}, {}
    tally.ends, tally.epoch, account.changed = 0, (tally.epoch or 0) + 1, true
  end
end

-- The only time that a step reads other holds than its own: when the earliest lease may have ended.
local function expire(account, lifetime)
  local tally, fields = account.tally, redis.call('HGETALL', account.key)
  tally.due, account.changed = nil, true
  for i = 1, #fields, 2 do
    if fields[i]:sub(1, #HOLD) == HOLD then
      local id, held = fields[i]:sub(#HOLD + 1), cjson.decode(fields[i + 1])
      if held[2] > now then
        tally.due = math.min(tally.due or held[2], held[2])
      else
        release(account, id, held)
        if not held[4] then
          local amounts = is_current(account, held) and held[1] or {}
          add(tally.used, amounts, 1)
          put_hold(account, id, {amounts, now + lifetime, held[3], true})
        end
      end
    end
  end
end

local function check(account, amounts, digest, hold)
  local tally, limits = account.tally, account.limits
  local wanted = hold and add(add({}, amounts, 1), account.shadow and hold[3] or hold[2], 1) or amounts
  for i = 1, #limits, 2 do
    local counter = limits[i]
    local used = (tally.used[counter] or 0) + 0
    local taken = used + (tally.held[counter] or 0) - (account.shadow and tally.excused[counter] or 0)
    if taken + (wanted[counter] or 0) > limits[i + 1] then return counter, used end
  end
  if digest and account.repeats and account.seen >= account.repeats then return 'repeats', account.seen end
end

local function charge(account, action, amounts, digest, hold)
  local tally = account.tally
  local held = hold and action == 'settle' and get_hold(account, hold[1])
  local used = held and not is_current(account, held) and {} or tally.used
  account.changed = true
  if account.window and tally.ends == 0 and used == tally.used then tally.ends = end_of(account.window) end
  if held then
    release(account, hold[1], held)
    if held[4] then add(used, held[1], -1, 0) end
    if next(hold[2]) then take(account, hold[1], hold[2], now + hold[4], held[3]) end
  elseif hold and action == 'admit' and not account.shadow then
    take(account, hold[1], hold[2], now + hold[4])
  end
  add(used, amounts, 1, 0)
  if account.denied then
    add(tally.excused, amounts, 1)
  elseif digest and account.repeats then
    account.seen = redis.call('HINCRBY', account.key, digest, 1)
  end
end

local function renew(account, hold)
  local held = hold and get_hold(account, hold[1])
  account.changed = true
  if held and not held[4] then
    held[2] = now + hold[4]
    put_hold(account, hold[1], held)
  elseif hold and not held and next(hold[2]) and not account.shadow then
    take(account, hold[1], hold[2], now + hold[4])
  end
end

local function reset(account)
  for _, field in ipairs(redis.call('HKEYS', account.key)) do
    if field:sub(1, #HOLD) ~= HOLD then redis.call('HDEL', account.key, field) end
  end
  account.tally.used, account.tally.excused, account.changed = {}, {}, true
end

local function apply(request, first)
  local action, number, lifetime, amounts, digest, hold, record = unpack(request[1])
  local known, accounts = request[3], {}
  for i, terms in ipairs(request[2]) do
    local key = KEYS[first + i]
    local stored = redis.pcall('HMGET', key, 'layout', 'tally', digest or '')
    if stored.err then return string.find(stored.err, 'WRONGTYPE') and '"foreign"' or error(stored) end
    if stored[1] and tonumber(stored[1]) > LAYOUT then return '"newer"' end
    local tally = whole(stored[2] and cjson.decode(stored[2]) or {used = {}})
    local behind = terms[1] > 0 and (tally.born ~= terms[1] or tally.version < terms[2])
    if behind and not known then return '0' end
    accounts[i] = {key = key, text = stored[2], tally = tally, seen = tonumber(stored[3]) or 0, layout = stored[1],
      behind = behind, limits = terms[3], repeats = terms[4], shadow = terms[5], window = terms[6]}
  end

  local lane = number > 0 and KEYS[first + #accounts + 1]
  if lane and (tonumber(redis.call('GET', lane)) or 0) >= number then action, lane = 'read', nil end

  for i, account in ipairs(accounts) do
    if account.layout == '1' then migrate(account, lifetime) end
    if account.behind then
      restore(account, whole(known[i][1]), known[i][2], known[i][3], known[i][4])
      account.seen = math.max(account.seen, digest and known[i][2][digest] or 0)
    end
    roll(account)
    if account.tally.due and account.tally.due <= now then expire(account, lifetime) end
  end
  if action == 'admit' then
    for _, account in ipairs(accounts) do
      account.denied, account.used = check(account, amounts, digest, hold)
      if account.denied and not account.shadow then action, lane = 'read', nil end
    end
  end
  -- This write comes first: a server that is out of memory refuses a script's first write, and no later one.
  if lane then redis.call('SET', lane, number, 'PX', lifetime) end
  if record then
    local run, marks = KEYS[first + #accounts + 1], KEYS[first + #accounts + 2]
    redis.call('HSET', run, 'layout', LAYOUT, 'record', record[1], 'written', now)
    redis.call('PEXPIRE', run, lifetime)
    if record[2] ~= '' then
      redis.call('SADD', marks, record[2])
      redis.call('PEXPIRE', marks, record[3])
    end
  end

  local replies = {}
  for i, account in ipairs(accounts) do
    local tally = account.tally
    if action == 'admit' or action == 'settle' then
      charge(account, action, amounts, digest, hold)
    elseif action == 'reset' then
      reset(account)
    elseif action == 'renew' or action == 'publish' then
      renew(account, hold)
    elseif action == 'close' and i == 1 then
      tally.used.closed, account.changed = 1, true
    end
    if account.changed then
      tally.born, tally.version = tally.born > 0 and tally.born or now, tally.version + 1
    end
    local text = not account.changed and account.text or encode(tally)
    if account.changed then
      redis.call('HSET', account.key, 'layout', LAYOUT, 'tally', text)
      redis.call('PEXPIRE', account.key, math.max(0, tally.ends - now) + lifetime)
    end
    replies[i] = string.format('[%s,%d,%s,%.0f]', text, account.seen,
      account.denied and cjson.encode(account.denied) or 0, account.used or 0)
  end
  return '[' .. table.concat(replies, ',') .. ']'
end

local replies, first = {}, 0
for i, argument in ipairs(ARGV) do
  local request = cjson.decode(argument)
  replies[i] = apply(request, first)
  if replies[i] == '0' then break end
  first = first + #request[2] + (request[1][2] > 0 and 1 or 0) + (request[1][7] and 2 or 0)
end
return '[' .. table.concat(replies, ',') .. ']'
