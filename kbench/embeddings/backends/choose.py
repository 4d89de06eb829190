"""From a name in `--backend` to its factory."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from kbench.embeddings.bags import EmbeddingBags
from kbench.embeddings.spec import Lookup
from kbench.embeddings.tables import Tables
from kbench.embeddings.workload import Workload
from kbench.errors import BadInputError, blaming
from kbench.loading import load_callable, require_extra
from kbench.timing.operators import as_operator

Kernel = Callable[..., torch.Tensor]
Factory = Callable[[Tables, Lookup], Kernel]


def default_backends(workload: Workload) -> list[str]:
    if workload.managed:
        return ["fbgemm"]
    return ["kbench", "fbgemm"] if importlib.util.find_spec("fbgemm_gpu") else ["kbench"]


def factory_of(name: str, workload: Workload, device: torch.device) -> Factory:
    """Refuses, before any table is built, a backend that cannot honour the workload."""
    if workload.managed and (name != "fbgemm" or device.type == "cpu"):
        raise BadInputError(f"--managed needs --backend fbgemm on a GPU; this is {name} on {device.type}")
    if name == "kbench":
        return _kbench
    if name == "fbgemm":
        require_extra("fbgemm", "fbgemm_gpu")
        return functools.partial(_fbgemm, workload)
    if name == "torch":
        from kbench.embeddings.backends.per_table import PerTableOperators

        return PerTableOperators
    with blaming("--backend"):
        if ":" not in name:
            raise BadInputError(f"{name!r} is none of kbench, fbgemm, torch or package.module:factory")
        return functools.partial(_users_own, name, load_callable(name))


def _kbench(tables: Tables, lookup: Lookup) -> Kernel:
    return EmbeddingBags(tables, **vars(lookup))


def _fbgemm(workload: Workload, tables: Tables, lookup: Lookup) -> Kernel:
    from kbench.embeddings.fbgemm import build_module

    index_dtype = getattr(torch, workload.index_dtype)
    return build_module(tables, lookup, workload.bounds_check_mode, workload.managed, index_dtype)


def _users_own(name: str, factory: Factory, tables: Tables, lookup: Lookup) -> Kernel:
    kernel = factory(tables, lookup)
    if tables.device.type != "cpu":
        return kernel
    # The operator carries no arguments, so that `prepare` may return anything.
    pending: list[tuple[Any, ...]] = []
    outputs: list[torch.Tensor] = []
    operator = as_operator(name.rpartition(":")[2], "() -> ()", lambda: outputs.append(kernel(*pending.pop())))

    def call(*arguments: Any) -> torch.Tensor:
        pending.append(arguments)
        operator()
        return outputs.pop()

    if hasattr(kernel, "prepare"):
        vars(call)["prepare"] = kernel.prepare
    return call
