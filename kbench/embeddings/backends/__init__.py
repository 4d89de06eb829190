"""The kernels that a benchmark can time.

A backend is a function `factory(tables, lookup)` that returns the kernel, which is called as
`kernel(indices, offsets, per_sample_weights)`. If the kernel has a method `prepare`, that gets each request
once, untimed, and returns the arguments to call the kernel with instead.
"""
