-- For wrk: posts its first argument, and ends with a line of JSON.

function init(arguments)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  wrk.body = arguments[1]
end

function done(summary, latency)
  local errors = 0
  for _, count in pairs(summary.errors) do
    errors = errors + count
  end
  print(string.format(
    '{"requests": %d, "duration_us": %d, "p50_us": %d, "errors": %d}',
    summary.requests, summary.duration, latency:percentile(50), errors
  ))
end
