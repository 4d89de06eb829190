"""The one path of every benchmark. A family says what to run, and `run_family` does the rest."""
