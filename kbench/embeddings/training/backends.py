"""From a name in `--backend` to its factory of trainable modules.

A factory takes `(tables, lookup, optimizer)` and returns a module like FBGEMM's. That is called as
`module(indices, offsets, per_sample_weights)`, updates its rows in the backward pass of the result, and has the methods
`split_embedding_weights` and `split_optimizer_states`. It may also have `prepare`, as an inference kernel may, and
`step`, which is called after each backward pass and timed with it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kbench.embeddings.backends.choose import check_managed, users_factory
from kbench.embeddings.settings import EmbeddingSettings
from kbench.embeddings.spec import Lookup
from kbench.embeddings.tables import Tables
from kbench.embeddings.training.bags import TrainableBags
from kbench.embeddings.training.optimizer import Optimizer
from kbench.embeddings.training.per_table import SparseTrainer
from kbench.imports import require_extra

TrainerFactory = Callable[[Tables, Lookup, Optimizer], Any]
_NO_SCALER = torch.amp.GradScaler(enabled=False)  # one that the process has is not the benchmark's


def trainer_factory_of(name: str, job: EmbeddingSettings, device: torch.device) -> TrainerFactory:
    """Refuses, before any table is built, a backend that cannot honour the workload."""
    check_managed(name, job.workload, device)
    if name == "kbench":
        return functools.partial(_own, job.workload.seed)
    if name == "torch":
        return functools.partial(SparseTrainer, weight_gradient_tables=job.weight_gradient_tables)
    if name == "fbgemm":
        require_extra("fbgemm", "fbgemm_gpu")
        return functools.partial(_fbgemm, job, device)
    return users_factory(name)


def _own(seed: int, tables: Tables, lookup: Lookup, optimizer: Optimizer) -> TrainableBags:
    bags = TrainableBags(tables, optimizer, **vars(lookup), seed=seed)
    bags.grad_scaler = _NO_SCALER
    return bags


def _fbgemm(job: EmbeddingSettings, device: torch.device, tables: Tables, lookup: Lookup, optimizer: Optimizer) -> Any:
    from kbench.embeddings.training.fbgemm import build_module

    workload = job.workload
    index_dtype = getattr(torch, workload.index_dtype)
    types = {"embedding_table_index_type": index_dtype, "embedding_table_offset_type": index_dtype}
    managed_by = device if workload.managed else None
    module = build_module(tables, lookup, optimizer, workload.bounds_check_mode, managed_by, **types)
    if 0 < job.weight_gradient_tables < len(tables.specs):
        wanted = (torch.arange(len(tables.specs), device=device) < job.weight_gradient_tables).int()
        module.forward = functools.partial(module.forward, feature_requires_grad=wanted)
    return module
