-- Its arguments are pairs of a path and a file to post there, taken in turn. It ends with one line
-- of JSON. With one pair there are no per-request hooks, so wrk spends as little of the shared cores
-- as it can.

function init(args)
  wrk.method = "POST"
  local requests, turn = {}, 0
  for index = 2, #args, 2 do
    wrk.body = assert(io.open(args[index], "rb")):read("*a")
    requests[index / 2] = wrk.format(nil, args[index - 1])
  end
  if #requests > 1 then
    function request()
      turn = turn % #requests + 1
      return requests[turn]
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests": %d, "us": %d, "p50_us": %d, "p99_us": %d, "bad_status": %d, "broken": %d}',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99),
    errors.status, errors.connect + errors.read + errors.write + errors.timeout))
end
