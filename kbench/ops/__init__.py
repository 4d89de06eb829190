"""Operator benchmarks: built in, from a user's file, or in KernelBench's format."""
