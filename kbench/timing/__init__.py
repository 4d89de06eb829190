"""measure(): warmup, cache state, capture, devices and their peaks."""
