"""Put on PYTHONPATH for commands that run in a worktree. It is a package only so that it gets installed."""
