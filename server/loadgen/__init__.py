"""Open-loop load: when requests arrive, how they are sent, and what became of them."""
