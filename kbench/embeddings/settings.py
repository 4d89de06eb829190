"""What an embedding command is asked to run. Imports no torch."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kbench.embeddings.workload import Workload
from kbench.results.result import Param, Params
from kbench.timing.settings import Settings

if TYPE_CHECKING:
    from kbench.embeddings.requests import Request
    from kbench.embeddings.training.optimizer import Optimizer

LEARNING_RATE = EPS = 0.1  # as in FBGEMM's benchmark


@dataclass(frozen=True)
class Training:
    optimizer: "Optimizer"
    weight_gradient_tables: int | None = None  # the first tables, whose per-sample weights get a gradient; None is all
    is_deterministic: bool = False  # under torch.use_deterministic_algorithms

    def params(self) -> Params:
        """Options that are at their defaults are left out, so that new ones keep old cases."""
        optimizer, tables = self.optimizer, self.weight_gradient_tables
        optional: dict[str, tuple[Param, Param]] = {
            "learning_rate": (optimizer.learning_rate, LEARNING_RATE),
            "eps": (optimizer.eps, EPS),
            "weight_decay": (optimizer.weight_decay, 0),
            "decay_mode": (optimizer.decay_mode, "none"),
            "rounding": ("stochastic" if optimizer.stochastic_rounding else None, None),
            "weighted_num_requires_grad": (tables, None),
            "deterministic": (self.is_deterministic, False),
        }
        given: Params = {name: value for name, (value, usual) in optional.items() if value != usual}
        return {"optimizer": optimizer.name, **given}

    def describe(self) -> str:
        optimizer = self.optimizer
        decay = f" with {optimizer.decay_mode} decay" if optimizer.weight_decay else ""
        return f"{optimizer.name}{decay}{', stochastic rounding' if optimizer.stochastic_rounding else ''}"


@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings:
    name: str
    workload: Workload
    timing: Settings
    backends: Sequence[str] = ()  # by default kbench, and FBGEMM or else torch
    more_backends: Sequence[str] = ()
    requests: "Sequence[Request] | None" = None  # replayed; by default they are drawn
    start_script: str | None = None
    end_script: str | None = None
    training: Training | None = None  # None is inference
    finds_limits: bool = False
    names_device: bool = False  # in its parameters, where jobs on two devices are compared

    @property
    def backend_names(self) -> list[str]:
        peer = "fbgemm" if importlib.util.find_spec("fbgemm_gpu") else "torch"
        usual = ["fbgemm"] if self.workload.managed else ["kbench", peer]
        return list(dict.fromkeys([*(self.backends or usual), *self.more_backends]))

    @property
    def weight_gradient_tables(self) -> int:
        """How many tables, from the first, have per-sample weights that get a gradient."""
        if not (self.training and self.workload.weighted):
            return 0
        given = self.training.weight_gradient_tables
        return len(self.workload.dims) if given is None else given

    def params(self) -> Params:
        return {**self.workload.params(), **(self.training.params() if self.training else {}), **self.timing.params()}

    def describe(self) -> str:
        return ", ".join(part.describe() for part in (self.workload, self.training) if part)
