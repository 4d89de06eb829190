"""Registers `kbench::embedding_bags` with torch, and plans its calls."""

import ctypes
import functools
import importlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch

from kbench.embeddings.cpu.machine_code import address_of
from kbench.embeddings.cpu.records import PLAN, TORCH_FUNCTIONS, Variant
from kbench.embeddings.cpu.target import host_target
from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.plan import feature_records
from kbench.embeddings.spec import Lookup
from kbench.embeddings.tables import Tables
from kbench.errors import KbenchError
from kbench.torch_private import c_interface

_SCHEMA = (
    "embedding_bags(Tensor plan, Tensor weights, Tensor remapping, Tensor indices, Tensor offsets, "
    "Tensor sample_weights) -> (Tensor, int)"
)
_LARGE_TABLES_BYTES = 8 << 20
_library = torch.library.Library("kbench", "FRAGMENT")
_registering = threading.Lock()


def cpu_kernel(
    tables: Tables,
    feature_tables: Sequence[int],
    lookup: Lookup,
    index_bytes: int,
    offset_bytes: int,
    is_weighted: bool,
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, int]]:
    """A function from contiguous indices, offsets and float32 weights to the output and a status."""
    assert tables.strides_bytes == [spec.row_bytes for spec in tables.specs]
    with _registering:
        operator = _operator()
    variants = [
        Variant(
            spec.format,
            spec.dim,
            lookup.output_dtype,
            index_bytes,
            offset_bytes,
            lookup.is_pooled,
            is_weighted,
            pruned is not None,
            is_large=tables.buffer.numel() > _LARGE_TABLES_BYTES,
        )
        for spec, pruned in zip(tables.specs, tables.remappings, strict=True)
    ]
    routines = {variant: _compiled("routines", "build_routine", variant, host_target()) for variant in set(variants)}
    header = np.zeros(1, PLAN)
    header["worker"] = _compiled("entry", "build_worker", offset_bytes)
    header["features"] = len(feature_tables)
    header["output_columns"] = lookup.output_columns([tables.specs[table] for table in feature_tables])
    header["output_dtype_code"] = getattr(c_interface(), f"aoti_torch_dtype_{TORCH_DTYPE_NAMES[lookup.output_dtype]}")()
    header["widest_row_bytes"] = max(tables.strides_bytes)
    header["is_pooled"] = lookup.is_pooled
    header["is_mean"] = lookup.pooling == "mean"
    features = feature_records(tables, feature_tables, lookup, dict(enumerate(map(routines.__getitem__, variants))))
    plan = torch.from_numpy(np.concatenate([header.view(np.int64), features.view(np.int64)]))
    return functools.partial(operator, plan, tables.buffer, tables.remapping_buffer)


def _compiled(module: str, builder: str, *arguments: Any) -> int:
    """The builder's module imports numba, so it loads only if the cache lacks the code."""
    return address_of(
        (builder, arguments), lambda: getattr(importlib.import_module(f"{__package__}.{module}"), builder)(*arguments)
    )


@functools.cache
def _operator() -> Callable[..., Any]:
    torch_c = c_interface()
    for name in TORCH_FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(getattr(torch_c, name), ctypes.c_void_p).value)
    entry = ctypes.c_void_p(_compiled("entry", "build_entry"))
    _library.define(_SCHEMA)
    implementations = ctypes.c_void_p()
    if torch_c.aoti_torch_library_init_impl(
        b"kbench", b"CPU", b"kbench", 0, ctypes.byref(implementations)
    ) or torch_c.aoti_torch_library_impl(implementations, b"embedding_bags", entry):
        raise KbenchError(f"torch {torch.__version__} refused to register kbench's CPU kernel")
    return torch.ops.kbench.embedding_bags.default
