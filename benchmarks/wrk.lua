-- Posts the file named by the script's first argument, and ends with one line of JSON.
-- Further arguments are paths to take in turn. Without them there are no per-request hooks, so wrk
-- spends as little of the shared cores as it can.

function init(args)
  wrk.method = "POST"
  wrk.body = assert(io.open(args[1], "rb")):read("*a")
  if #args > 1 then
    local requests, turn = {}, 0
    for index = 2, #args do
      requests[index - 1] = wrk.format(nil, args[index])
    end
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
