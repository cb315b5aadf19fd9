-- One atomic step of the ledger; ledger.py is the same arithmetic, and one test suite holds both to it.
-- KEYS: the accounts, then the caller's lane if the step must be applied only once.
-- ARGV[1]: [[action, number, lifetime, amounts, repeat, hold], [[version, limits, repeats, shadow, window], ...]]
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
  local tally = account.tally
  tally.version, account.changed = seen.version, true
  if account.window and (seen.ends <= now or (tally.ends > now and tally.ends ~= seen.ends)) then return end
  if tally.ends ~= seen.ends then tally.used, tally.ends = {}, seen.ends end
  for counter, n in pairs(seen.used) do tally.used[counter] = exact(math.max(n + 0, (tally.used[counter] or 0) + 0)) end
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
    tally.used, tally.held, tally.holds, tally.leases, tally.ends, account.changed = {}, {}, {}, {}, 0, true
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
    if used + (tally.held[counter] or 0) + (wanted[counter] or 0) > limits[i + 1] then return counter, used end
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
    add(tally.held, amounts, -1)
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
  local tally = stored[2] and cjson.decode(stored[2])
    or {version = 0, ends = 0, used = {}, held = {}, holds = {}, leases = {}, gone = {}}
  if tally.version < terms[1] and not known then return nil end
  accounts[i] = {key = KEYS[i], text = stored[2], tally = tally, seen = tonumber(stored[3]) or 0,
    behind = tally.version < terms[1], limits = terms[2], repeats = terms[3], shadow = terms[4], window = terms[5]}
end

local lane = KEYS[#accounts + 1]
if lane and (tonumber(redis.call('GET', lane)) or 0) >= number then action, lane = 'read', nil end

for i, account in ipairs(accounts) do
  if account.behind then
    restore(account, known[i][1], known[i][2])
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
    tally.used, account.changed = {}, true
    if account.shadow then tally.held = {} end
  elseif action == 'renew' then
    account.changed = true
    if hold and tally.holds[hold[1]] then tally.leases[hold[1]] = now + hold[4] end
  end
  if account.changed then tally.version = tally.version + 1 end
  local text = not account.changed and account.text or cjson.encode(tally)
  if account.changed then
    redis.call('HSET', account.key, 'layout', LAYOUT, 'tally', text)
    redis.call('PEXPIRE', account.key, math.max(0, tally.ends - now) + lifetime)
  end
  replies[i] = string.format('[%s,%d,%s,%.0f]', text, account.seen,
    account.denied and cjson.encode(account.denied) or 0, account.used or 0)
end
return '[' .. table.concat(replies, ',') .. ']'
