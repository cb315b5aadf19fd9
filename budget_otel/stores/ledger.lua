-- One atomic step of the ledger; ledger.py is the same arithmetic, and one test suite holds both to it.
-- KEYS: the accounts, then the caller's lane if the step must be applied only once.
-- ARGV[1]: [[action, number, lifetime, amounts, repeat, hold], [[born, version, limits, repeats, shadow, window], ...]]
-- ARGV[2]: what the caller last saw of each account, sent only after a reply of nil has asked for it.
local LAYOUT = 1
local request = cjson.decode(ARGV[1])
local action, number, lifetime, amounts, digest, hold = unpack(request[1])
local known = ARGV[2] and cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local DAY = 86400000
local LENGTHS = {minute = 60000, hour = 3600000, day = DAY}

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
end

-- What is empty is left out of a stored tally.
local SELDOM_USED = {'held', 'excused', 'holds', 'leases', 'gone', 'lost'}

local function whole(tally)
  tally.born, tally.version, tally.ends = tally.born or 0, tally.version or 0, tally.ends or 0
  for i = 1, #SELDOM_USED do tally[SELDOM_USED[i]] = tally[SELDOM_USED[i]] or {} end
  return tally
end

local function encode(tally)
  if not next(tally.holds) then tally.held = {} end
  for i = 1, #SELDOM_USED do
    if not next(tally[SELDOM_USED[i]]) then tally[SELDOM_USED[i]] = nil end
  end
  return cjson.encode(tally)
end

local function release(tally, id)
  local held = tally.holds[id]
  if held then add(tally.held, held, -1) end
  tally.holds[id], tally.leases[id] = nil, nil
  return held
end

local function take(tally, id, held, lease)
  tally.holds[id], tally.leases[id] = {}, lease
  add(tally.holds[id], held, 1)
  add(tally.held, held, 1)
end

local function restore(account, seen, repeats)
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
  for id, held in pairs(seen.holds) do
    if not (tally.holds[id] or tally.gone[id]) then take(tally, id, held, seen.leases[id] or now) end
  end
  for each, n in pairs(repeats) do
    redis.call('HSET', account.key, each, math.max(n, tonumber(redis.call('HGET', account.key, each)) or 0))
  end
end

local function advance(account)
  local tally = account.tally
  if account.window and tally.ends ~= 0 and tally.ends <= now then
    tally.gone = {}
    for id in pairs(tally.holds) do tally.gone[id] = {} end
    tally.used, tally.held, tally.excused, tally.holds, tally.leases, tally.lost = {}, {}, {}, {}, {}, {}
    tally.ends, account.changed = 0, true
  end
  for id, lease in pairs(tally.leases) do
    if lease <= now then
      tally.gone[id], account.changed = release(tally, id), true
      add(tally.used, tally.gone[id], 1)
    end
  end
end

local function check(account)
  local tally, limits, wanted = account.tally, account.limits, amounts
  if hold then
    wanted = {}
    add(wanted, amounts, 1)
    add(wanted, account.shadow and hold[3] or hold[2], 1)
    add(wanted, tally.holds[hold[1]] or {}, -1)
  end
  for i = 1, #limits, 2 do
    local counter = limits[i]
    local used = (tally.used[counter] or 0) + 0
    local taken = used + (tally.held[counter] or 0) - (account.shadow and tally.excused[counter] or 0)
    if taken + (wanted[counter] or 0) > limits[i + 1] then return counter, used end
  end
  if digest and account.repeats and account.seen >= account.repeats then return 'repeats', account.seen end
end

local function charge(account)
  local tally = account.tally
  account.changed = true
  local gone = hold and tally.gone[hold[1]]
  if gone then
    local straddles = action == 'settle' and not next(gone)
    if not (straddles and next(hold[2])) then tally.gone[hold[1]] = nil end
    if straddles then return end
    add(tally.used, gone, -1, 0)
  end
  if account.window and tally.ends == 0 then tally.ends = end_of(account.window) end
  add(tally.used, amounts, 1, 0)
  if account.denied then
    add(tally.excused, amounts, 1)
  elseif digest and account.repeats then
    account.seen = redis.call('HINCRBY', account.key, digest, 1)
  end
  if hold and not account.shadow then
    release(tally, hold[1])
    if next(hold[2]) then take(tally, hold[1], hold[2], now + hold[4]) end
  end
end

local accounts = {}
for i, terms in ipairs(request[2]) do
  local stored = redis.call('HMGET', KEYS[i], 'layout', 'tally', digest or '')
  if stored[1] and tonumber(stored[1]) > LAYOUT then return redis.error_reply('NEWER_LAYOUT') end
  local tally = whole(stored[2] and cjson.decode(stored[2]) or {used = {}})
  local behind = terms[1] > 0 and (tally.born ~= terms[1] or tally.version < terms[2])
  if behind and not known then return nil end
  accounts[i] = {key = KEYS[i], text = stored[2], tally = tally, seen = tonumber(stored[3]) or 0,
    behind = behind, limits = terms[3], repeats = terms[4], shadow = terms[5], window = terms[6]}
end

local lane = KEYS[#accounts + 1]
if lane and (tonumber(redis.call('GET', lane)) or 0) >= number then action, lane = 'read', nil end

for i, account in ipairs(accounts) do
  if account.behind then
    restore(account, whole(known[i][1]), known[i][2])
    account.seen = math.max(account.seen, digest and known[i][2][digest] or 0)
  end
  advance(account)
end
if action == 'admit' then
  for _, account in ipairs(accounts) do
    account.denied, account.used = check(account)
    if account.denied and not account.shadow then action, lane = 'read', nil end
  end
end
-- This write comes first: a server that is out of memory refuses a script's first write, and no later one.
if lane then redis.call('SET', lane, number, 'PX', lifetime) end

local replies = {}
for i, account in ipairs(accounts) do
  local tally = account.tally
  if action == 'admit' or action == 'settle' then
    charge(account)
  elseif action == 'reset' then
    redis.call('UNLINK', account.key)
    tally.used, tally.excused, account.changed = {}, {}, true
  elseif action == 'renew' then
    account.changed = true
    if hold and tally.holds[hold[1]] then tally.leases[hold[1]] = now + hold[4] end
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
