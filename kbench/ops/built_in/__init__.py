"""The built-in families, a file each. Bytes count each input and output once; FLOPs count a multiply-add as two."""

import torch

from kbench.ops.axes import ByDevice

DTYPES = ByDevice(host=[torch.float32], accelerator=[torch.bfloat16])
TOKENS = ByDevice(host=[8, 512], accelerator=[16, 2048, 16384])  # a decoding step, and whole prompts
HIDDEN_SIZES = ByDevice(host=[768, 4096], accelerator=[4096, 8192])  # GPT-2, Llama 3 8B and 70B
