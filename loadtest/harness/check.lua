-- For wrk with one thread: checks every answer, and prints one line of JSON for clients.py.
-- Arguments: connections, a file with the expected answer, "whole" or "part", a file with the body.
local ffi = require("ffi")
ffi.cdef [[
  typedef struct { long seconds, nanoseconds; } moment;
  int clock_gettime(int clock, moment *result);
]]
local moment = ffi.new("moment")
local CLOCK_MONOTONIC = 1

local function now()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, moment)
  return tonumber(moment.seconds) + tonumber(moment.nanoseconds) / 1e9
end

local function read(path)
  local file = assert(io.open(path, "rb"))
  local content = file:read("*a")
  file:close()
  return content
end

local thread, connections, expected, whole
answers, wrong, first, last = 0, 0, 0, 0

function setup(only_thread)
  thread = only_thread
end

function init(args)
  connections, expected, whole = tonumber(args[1]), read(args[2]), args[3] == "whole"
  if args[4] then
    wrk.method, wrk.body = "POST", read(args[4])
  end
end

function response(status, _, body)
  answers, last = answers + 1, now()
  if answers == connections then
    first = last
  end
  local right = body == expected or not whole and body:find(expected, 1, true)
  if status < 200 or status > 299 or not right then
    wrong = wrong + 1
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"answers": %d, "wrong": %d, "lost": %d, "first": %f, "last": %f, "p50": %d, "p99": %d}',
    thread:get("answers"), thread:get("wrong"),
    errors.connect + errors.read + errors.write + errors.timeout,
    thread:get("first"), thread:get("last"), latency:percentile(50), latency:percentile(99)
  ))
end
