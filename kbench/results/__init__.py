"""Results: their type, statistics, text and files."""
