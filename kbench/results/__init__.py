"""What a benchmark produces: the Result, its metrics, its file and the store."""
