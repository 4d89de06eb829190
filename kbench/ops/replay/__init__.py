"""Operators rebuilt from a trace.

recorded.py reads what the trace holds of a call's arguments. rebuild.py finds the overload that fits them, and
contents.py says which values each tensor may hold. family.py times the calls, and file.py writes one out.
Both run in worker.py's process, which isolated.py starts.
"""
