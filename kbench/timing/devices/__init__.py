"""All that differs between timing on a CPU and on a GPU."""
