"""Who may do what: API keys, and the rules for a server without them."""
