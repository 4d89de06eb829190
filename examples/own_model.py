"""Your own model:

kbench model examples/own_model.py:classifier --batch-size 16
"""

import torch


def classifier(batch_size=4):
    """Returns the module and its inputs: a tensor, a tuple of arguments, or a dict of keyword arguments."""
    module = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 10))
    return module, (torch.randn(batch_size, 256),)
