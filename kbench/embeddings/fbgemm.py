"""To and from FBGEMM's inference module, `IntNBitTableBatchedEmbeddingBagsCodegen`."""

from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation, PoolingMode
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

from kbench.embeddings.fbgemm_vectors import enable_vector_kernels
from kbench.embeddings.formats import ROW_BITS, SCALE_BIAS_BYTES
from kbench.embeddings.spec import BOUNDS_CHECKS, Lookup, TableSpec
from kbench.embeddings.tables import Tables
from kbench.errors import BadInputError


def build_module(
    tables: Tables,
    lookup: Lookup,
    bounds_check_mode: int | None = None,
    managed_by: torch.device | None = None,
    index_dtype: torch.dtype = torch.int32,
) -> Any:
    """FBGEMM's module with a copy of `tables`: on their device, or in managed memory for the GPU `managed_by`."""
    device = managed_by or tables.device
    if device.type == "cpu":
        enable_vector_kernels()
    on_gpu = EmbeddingLocation.MANAGED if managed_by else EmbeddingLocation.DEVICE
    location = EmbeddingLocation.HOST if device.type == "cpu" else on_gpu
    fp8 = next((spec for spec in tables.specs if spec.row_type == "fp8"), tables.specs[0])
    remappings = tables.remappings
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", spec.rows, spec.dim, SparseType(spec.row_type), location) for spec in tables.specs],
        index_remapping=remappings if any(remapping is not None for remapping in remappings) else None,
        pooling_mode=PoolingMode[lookup.pooling.upper()],
        device=device,
        bounds_check_mode=BoundsCheckMode(bounds_check_mode or BOUNDS_CHECKS.index(lookup.bounds_check)),
        output_dtype=SparseType(lookup.output_dtype),
        fp8_exponent_bits=fp8.fp8_exponent_bits,
        fp8_exponent_bias=fp8.fp8_exponent_bias,
        indices_dtype=index_dtype,
    )
    module.initialize_weights()
    for table, rows in enumerate(_stored_rows(module, tables)):
        rows.copy_(tables.rows(table))
    return module


def read_module(module: Any) -> tuple[Tables, Lookup]:
    _check_readable(module)
    specs = []
    for _, rows, dim, row_type, _ in module.embedding_specs:
        fp8_format = (module.fp8_exponent_bits, module.fp8_exponent_bias) if row_type.value == "fp8" else ()
        specs.append(TableSpec(rows, dim, row_type.value, *fp8_format))
    tables = Tables(specs, _remappings(module), module.current_device)
    for table, rows in enumerate(_stored_rows(module, tables)):
        tables.rows(table).copy_(rows)
    lookup = Lookup(
        pooling=PoolingMode(module.pooling_mode).name.lower(),
        output_dtype=SparseType.from_int(module.output_dtype).value,
        bounds_check=BOUNDS_CHECKS[module.bounds_check_mode_int],
    )
    return tables, lookup


def _stored_rows(module: Any, tables: Tables) -> list[torch.Tensor]:
    padded = module.split_embedding_weights(split_scale_shifts=False)
    return [rows[:, : spec.row_bytes] for (rows, _), spec in zip(padded, tables.specs, strict=True)]


def _remappings(module: Any) -> list[torch.Tensor | None] | None:
    if not module.index_remappings_array.numel():
        return None
    if list(module.feature_table_map) != list(range(len(module.embedding_specs))):
        raise BadInputError("FBGEMM takes remappings by feature; kbench cannot copy them beside a feature_table_map")
    by_table = module.index_remappings_array.tensor_split(module.index_remappings_array_offsets[1:-1].tolist())
    return [remapping if len(remapping) else None for remapping in by_table]


def _check_readable(module: Any) -> None:
    if not isinstance(module, IntNBitTableBatchedEmbeddingBagsCodegen):
        raise BadInputError(
            f"from_fbgemm takes an IntNBitTableBatchedEmbeddingBagsCodegen, not {type(module).__name__}"
        )
    unsupported = {
        "has no weights yet; assign or initialise them first": not module.weight_initialized,
        "keeps scale and bias after the values (reverse_qparam)": module.reverse_qparam,
        "keeps scale and bias in another size than two fp16": module.scale_bias_size_in_bytes != SCALE_BIAS_BYTES,
        "prunes through a hash table; build it with use_array_for_index_remapping=True": (
            module.index_remapping_hash_table_cpu is not None or module.index_remapping_hash_table.numel()
        ),
        f"has a row type other than {', '.join(ROW_BITS)}": any(
            spec[3].value not in ROW_BITS for spec in module.embedding_specs
        ),
    }
    for reason, applies in unsupported.items():
        if applies:
            raise BadInputError(f"kbench cannot copy this FBGEMM module: it {reason}")
