"""Measurements that take many processes: ab, bisect and sweeps."""
