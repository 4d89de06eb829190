"""Kineto traces: read, attribute to calls, summarise, write."""
