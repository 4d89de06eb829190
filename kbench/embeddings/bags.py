"""kbench's embedding kernel as a torch module."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kbench.embeddings.plan import BAD_OFFSETS, NO_MEMORY
from kbench.embeddings.requests import Request, find_fault
from kbench.embeddings.spec import Lookup, TableSpec
from kbench.embeddings.tables import Tables
from kbench.errors import BadInputError

_INDEX_DTYPES = (torch.int32, torch.int64)
_LAYOUTS = "table_layouts"  # a key of the state dict
CompiledLookup = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, int]]


class EmbeddingBags(torch.nn.Module):
    """Looks up and pools rows of many tables in one call. For inference: it has no backward pass.

    tables:  TableSpecs, which get seeded random rows; or Tables, which are used as they are
    feature_tables:  the table that each feature reads; by default, one feature a table
    """

    def __init__(
        self,
        tables: Sequence[TableSpec] | Tables,
        *,
        pooling: str = "sum",
        output_dtype: str = "fp16",
        bounds_check: str = "raise",
        feature_tables: Sequence[int] | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.lookup = Lookup(pooling, output_dtype, bounds_check)
        specs = tables.specs if isinstance(tables, Tables) else tables
        self.feature_tables = tuple(range(len(specs)) if feature_tables is None else feature_tables)
        if not isinstance(tables, Tables):
            tables = Tables(specs, device=device or "cpu").fill_random(seed)
        if not self.feature_tables or not set(self.feature_tables) <= set(range(len(specs))):
            raise BadInputError(f"feature_tables must name tables from 0 to {len(specs) - 1}")
        self.lookup.check_fits(tables.specs)
        self._use(tables)
        if device is not None:
            self.to(device)

    @classmethod
    def from_fbgemm(cls, module: Any) -> "EmbeddingBags":
        """A copy of an `IntNBitTableBatchedEmbeddingBagsCodegen`: its weights, pruning and settings."""
        from kbench.embeddings.fbgemm import read_module

        tables, lookup = read_module(module)
        return cls(tables, **vars(lookup), feature_tables=module.feature_table_map)

    def forward(
        self, indices: torch.Tensor, offsets: torch.Tensor, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`indices` is flat and feature-major; `offsets` has features * batch size + 1 entries."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(indices, offsets, per_sample_weights)
        if per_sample_weights is None:
            weights, weights_form = indices, None  # the kernel takes a tensor there, and does not read it
        else:
            weights, weights_form = per_sample_weights, (per_sample_weights.dtype, per_sample_weights.device)
        form = indices.dtype, offsets.dtype, indices.device, offsets.device, weights_form
        kernel = self._kernels.get(form) or self._add_kernel(form)

        offset_count = offsets.numel()
        if (
            indices.dim() != 1
            or offsets.dim() != 1
            or not offset_count
            or (offset_count - 1) % len(self.feature_tables)
        ):
            raise BadInputError(
                f"indices and offsets must be flat, with {len(self.feature_tables)} * batch size + 1 offsets; "
                f"their shapes are {list(indices.shape)} and {list(offsets.shape)}"
            )
        if weights_form and weights.shape != indices.shape:
            raise BadInputError(
                f"per_sample_weights has shape {list(weights.shape)}, and indices {list(indices.shape)}"
            )
        if offset_count == 1 and indices.numel():
            raise BadInputError("there are indices, but offsets holds no bag")
        output, status = kernel(indices.contiguous(), offsets.contiguous(), weights.contiguous())
        if status:
            self._report(status, Request(indices, offsets, None))
        return output

    def _add_kernel(self, form: tuple[Any, ...]) -> CompiledLookup:
        """Checks each new combination of types and devices once, and builds its kernel."""
        index_dtype, offset_dtype, index_device, offset_device, weights_form = form
        weight_dtype, weight_device = weights_form or (torch.float32, index_device)
        device = self.tables.device
        if index_dtype not in _INDEX_DTYPES or offset_dtype not in _INDEX_DTYPES:
            raise BadInputError(f"indices and offsets must be int32 or int64, not {index_dtype} and {offset_dtype}")
        if {index_device, offset_device, weight_device} != {device}:
            raise BadInputError(f"the tables are on {device}, so indices, offsets and weights must be too")
        if weights_form and not self.lookup.is_pooled:
            raise BadInputError("per_sample_weights needs sum or mean pooling")
        if weight_dtype != torch.float32:
            raise BadInputError(f"per_sample_weights must be float32, not {weight_dtype}")
        self._kernels[form] = self._build_kernel(index_dtype.itemsize, offset_dtype.itemsize, bool(weights_form))
        return self._kernels[form]

    def _build_kernel(self, index_bytes: int, offset_bytes: int, is_weighted: bool) -> CompiledLookup:
        job = self.tables, self.feature_tables, self.lookup
        if self.tables.device.type == "cpu":
            from kbench.embeddings.cpu.kernel import cpu_kernel

            return cpu_kernel(*job, index_bytes, offset_bytes, is_weighted)
        from kbench.embeddings.gpu.launch import GpuKernel
        from kbench.embeddings.gpu.tuned import TunedKernel

        return TunedKernel(GpuKernel(*job, is_weighted))

    def _report(self, status: int, request: Request) -> None:
        if status & NO_MEMORY:
            raise torch.OutOfMemoryError("there is no memory for the output of the embedding lookup")
        if self.lookup.bounds_check == "ignore":
            return
        limits = self.tables.index_limits
        fault = find_fault(request, [limits[table] for table in self.feature_tables])
        if self.lookup.bounds_check != "warn":  # the CPU checks even in mode "none", since it is free
            raise IndexError(fault)
        remedy = "offsets were clamped" if status & BAD_OFFSETS else "row 0 was used"
        warnings.warn(f"{fault}; {remedy}", RuntimeWarning, stacklevel=5)

    def _use(self, tables: Tables) -> None:
        self.tables = tables
        self._kernels: dict[tuple[Any, ...], CompiledLookup] = {}
        self.register_buffer("weights", tables.buffer)
        self.register_buffer("remapping", tables.remapping_buffer)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "EmbeddingBags":
        """Behind `.to()`, `.cuda()` and the like: rows are padded on a GPU, so a move lays them out anew."""
        device = fn(self.tables.buffer[:0]).device
        if device != self.tables.device:
            self._use(self.tables.to(device))
        return self

    def _layout_texts(self) -> list[str]:
        """For each table, all that decides how its saved bytes are read."""
        tables = self.tables
        return [
            layout_text(spec)
            + (f", padded to {stride} bytes a row" if stride != spec.row_bytes else "")
            + (f", pruned from {len(remapping):,} rows" if remapping is not None else "")
            for spec, stride, remapping in zip(tables.specs, tables.strides_bytes, tables.remappings, strict=True)
        ]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Rows are saved as bytes, which other tables of the same size would accept. So it notes whose they are."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = "\n".join(self._layout_texts())  # as a tensor, which every format of checkpoint keeps
        destination[prefix + _LAYOUTS] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """Always into the buffers that the kernels read, even with `assign=True`."""
        name, layouts = prefix[:-1] or "the module", state.pop(prefix + _LAYOUTS, None)
        if layouts is not None:
            saved_texts = bytes(layouts.tolist()).decode().splitlines()
            pairs = itertools.zip_longest(saved_texts, self._layout_texts(), fillvalue="absent")
            for table, (saved, own) in enumerate(pairs):
                if saved != own:
                    *_, errors = rest
                    errors.append(f"table {table} is {saved} in the checkpoint, and {own} in {name}")
                    return
        elif any(prefix + buffer in state for buffer in self._buffers):
            warnings.warn(
                f"the checkpoint has no {prefix}{_LAYOUTS}, so only its size shows that it holds the tables of {name}; "
                "if it does, save it again",
                RuntimeWarning,
                stacklevel=2,
            )
        super()._load_from_state_dict(state, prefix, {**metadata, "assign_to_params_buffers": False}, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernels": {}}  # they hold addresses in this process

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._use(self.tables)

    def extra_repr(self) -> str:
        return f"{len(self.tables.specs)} tables, {self.lookup}"


def layout_text(spec: TableSpec) -> str:
    exponent = f" (exponent bits {spec.fp8_exponent_bits}, bias {spec.fp8_exponent_bias})"
    return f"{spec.rows:,} x {spec.dim} {spec.row_type}{exponent if spec.row_type == 'fp8' else ''}"
