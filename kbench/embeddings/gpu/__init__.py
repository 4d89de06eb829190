"""The GPU kernel: one Triton launch for all tables."""
