"""Your own embedding kernel, checked and timed beside kbench's:

kbench embeddings nbit-device-with-spec --weights-precision fp32 --backend kbench,examples/own_kernel.py:numpy_sum
"""

import numpy as np
import torch

from kbench.embeddings import Lookup


def numpy_sum(tables, lookup):
    """Runs once, untimed: check that the job is one you support, and lay the weights out as you like."""
    if {spec.row_type for spec in tables.specs} != {"fp32"} or lookup != Lookup("sum", "fp16", "none"):
        raise ValueError("this kernel sums fp32 rows into fp16, unchecked")
    weights = [tables.rows(number).numpy().view(np.float32) for number in range(len(tables.specs))]

    def kernel(indices, offsets, per_sample_weights):
        bags = indices.numpy().reshape(len(weights), -1, int(offsets[1]))  # every bag has the same size
        sums = [table[own].sum(axis=1) for table, own in zip(weights, bags, strict=True)]
        return torch.from_numpy(np.concatenate(sums, axis=1)).half()

    return kernel
