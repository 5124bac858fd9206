"""Text generation with SmolLM2-135M-Instruct, beside llama.cpp built for this processor.

`make llama-cpp` installs the peer.
"""
