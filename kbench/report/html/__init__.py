"""Many results as one HTML page."""
