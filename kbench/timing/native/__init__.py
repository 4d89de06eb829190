"""Makes native work that is no torch operator visible to Kineto: numba, NumPy, ctypes and extensions.

A survey (survey.py) follows a few untimed calls through `sys.monitoring`, and finds the bytecodes that start such
work. During a capture, a watch (watch.py) keeps events on those bytecodes alone, and opens a profiler range round
each. Both stand on hooks.py. callees.py and operands.py say what a bytecode runs.
"""
