"""The inference pipeline, its benchmark, and a server built on it."""
