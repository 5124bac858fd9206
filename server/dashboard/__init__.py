"""The dashboard: the page in `static/`, and what the server tells it."""
