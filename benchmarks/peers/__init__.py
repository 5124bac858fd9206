"""The servers that Duolane is compared with. `make peers` and `make infinity` install them.

`launch.py` starts them. The other files run inside them, in the peers' own environment.
"""
