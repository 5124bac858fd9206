"""One record for each request, and the metrics, logs and traces that read it."""
