"""Compiles the Triton kernel for GPUs that are not here, through Triton's own argument binding."""

import json
import re
import sys
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from kbench.embeddings import Lookup, Tables, TableSpec
from kbench.embeddings.formats import ROW_BITS
from kbench.embeddings.gpu.config import THREADS
from kbench.embeddings.gpu.kernel import embedding_bags
from kbench.embeddings.gpu.launch import COMPILER_OPTIONS, GpuKernel

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}
KERNELS = {
    "int4": (["int4"], Lookup("sum", "fp16", "none"), torch.int32),
    "fp16": (["fp16"], Lookup("sum", "fp16", "none"), torch.int32),
    "rows": (["int8"], Lookup("none", "int8", "raise"), torch.int64),
    "mixed": (list(ROW_BITS), Lookup("mean", "bf16", "warn"), torch.int64),
}

target = TARGETS[sys.argv[1]]
triton.runtime.driver.set_active(
    types.SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
)
report = {}
for name, (row_types, lookup, dtype) in KERNELS.items():
    remappings = [torch.arange(9) if name == "mixed" else None for _ in row_types]
    tables = Tables([TableSpec(9, 128, row_type) for row_type in row_types], remappings, padded_for_gpu=True)
    indices = torch.zeros(7, dtype=dtype)
    arguments = GpuKernel(tables, range(len(row_types)), lookup, name == "mixed").arguments(
        indices, indices, indices.float()
    )
    compiled = embedding_bags.run(
        **arguments, **COMPILER_OPTIONS, num_warps=THREADS // target.warp_size, grid=(1,), warmup=True
    )
    assembly = compiled.asm["ptx" if target.backend == "cuda" else "amdgcn"]
    report[name] = {
        "wide_loads": len(re.findall(r"ld\.global\.v4|(?:global|buffer)_load_dwordx4", assembly)),
        "spills": bool(re.search(r"st\.local|scratch_store", assembly)),
    }
print(json.dumps(report))
