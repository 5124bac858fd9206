"""Workarounds for PoCL 3, whose 3.0 is the OpenCL driver that pip installs. No other gets them.

version.py    recognises it, and prefers a newer PoCL where there is one
linking.py    puts linker.py in the place of the system's `ld`
cpu_name.py   names a processor that its compiler does not know
threads.py    pins its threads to cores
"""
