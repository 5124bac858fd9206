"""The wire protocols. They decode requests and encode answers; inference/ does the rest."""
