"""Models: loading them, example inputs, and the kernels of their forward pass."""
