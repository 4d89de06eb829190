"""The client that benchmarks LLM servers.

benchmark.py is the entry. driver.py sends the requests through a client from engines/, which records each reply in
an Exchange. summary.py then turns the exchanges into a Result.
"""
