"""kbench's trainable embedding tables as a torch module."""

import dataclasses
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kbench.embeddings.bags import EmbeddingBags, layout_text
from kbench.embeddings.formats import TORCH_DTYPE_NAMES
from kbench.embeddings.requests import Request
from kbench.embeddings.spec import PRUNED, Lookup, TableSpec
from kbench.embeddings.tables import Tables, zeroed_bytes
from kbench.embeddings.training.optimizer import TRAINABLE_ROW_TYPES, Optimizer
from kbench.embeddings.training.wrappers import WrapperCheck
from kbench.errors import BadInputError
from kbench.torch_private import is_gradient_wanted

# Takes the request, the output's gradient, the optimizer, a seed, and whether to return the weights' gradient.
BackwardKernel = Callable[[Request, torch.Tensor, Optimizer, int, bool], torch.Tensor | None]

_SEED_STRIDE = 0x9E3779B1  # keeps the steps of nearby seeds apart
_SEED_LIMIT = 1 << 31
_PROGRESS = struct.Struct("<qqd")  # the seed, the steps taken and the learning rate


class TrainableBags(EmbeddingBags):
    """Looks up and pools rows of many tables in one call. Its backward pass updates those rows in place.

    tables:  TableSpecs of fp32 or fp16 rows, which get seeded random values; or Tables, which are trained in place
    optimizer:  by default plain SGD, as in FBGEMM
    feature_tables:  the table that each feature reads; by default, one feature a table
    seed:  of the random rows, and of stochastic rounding
    """

    state: torch.Tensor
    _backward_kernels: dict[torch.dtype, BackwardKernel]  # by the type of the gradient
    grad_scaler: torch.amp.GradScaler | None = None  # the one that scales every loss which reaches these rows

    def __init__(
        self,
        tables: Sequence[TableSpec] | Tables,
        optimizer: Optimizer | None = None,
        *,
        pooling: str = "sum",
        output_dtype: str = "fp32",
        bounds_check: str = "raise",
        feature_tables: Sequence[int] | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
    ) -> None:
        _check_trainable(tables, optimizer)
        own_device = None if isinstance(tables, Tables) else device
        lookup = {"pooling": pooling, "output_dtype": output_dtype, "bounds_check": bounds_check}
        super().__init__(tables, **lookup, feature_tables=feature_tables, device=own_device, seed=seed)
        self._optimizer, self._seed, self.steps = optimizer or Optimizer(), seed, 0
        self._check_wrappers = WrapperCheck()
        state_sizes = [math.prod(self._optimizer.state_shape(spec)) for spec in self.tables.specs]
        *self.state_offsets, state_size = itertools.accumulate(state_sizes, initial=0)
        self.register_buffer("state", _zeroed_state(state_size, self.tables.device))
        # Autograd visits only what leads to a parameter. This one's gradient tells a GradScaler of an overflow.
        self.anchor = torch.nn.Parameter(torch.zeros((), device=self.tables.device))
        if device is not None:
            self.to(device)

    @classmethod
    def from_fbgemm(cls, module: Any) -> "TrainableBags":
        """A copy of a `SplitTableBatchedEmbeddingBagsCodegen`: its weights, optimizer, state and settings."""
        from kbench.embeddings.training.fbgemm import read_module

        tables, lookup, optimizer = read_module(module)
        bags = cls(tables, optimizer, **vars(lookup), feature_tables=module.feature_table_map)
        for mine, theirs in zip(bags.split_optimizer_states(), module.split_optimizer_states(), strict=False):
            for state, source in zip(mine, theirs, strict=True):
                state.copy_(source)
        return bags

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        if optimizer.name != self._optimizer.name:
            raise BadInputError(
                f"the state is that of {self._optimizer.name}; "
                f"for {optimizer.name}, build TrainableBags(bags.tables, optimizer)"
            )
        self._optimizer = optimizer

    def set_learning_rate(self, learning_rate: float) -> None:
        self.optimizer = dataclasses.replace(self.optimizer, learning_rate=learning_rate)

    def split_embedding_weights(self) -> list[torch.Tensor]:
        """For each table, a view of its rows to read or write."""
        return split_weights(self.tables)

    def split_optimizer_states(self) -> list[list[torch.Tensor]]:
        """For each table, a list with a view of its sums of squares. With SGD the lists are empty."""
        shapes = map(self._optimizer.state_shape, self.tables.specs)
        return [
            [self.state[offset : offset + math.prod(shape)].view(shape)] if math.prod(shape) else []
            for offset, shape in zip(self.state_offsets, shapes, strict=True)
        ]

    def forward(
        self, indices: torch.Tensor, offsets: torch.Tensor, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`indices` is flat and feature-major; `offsets` has features * batch size + 1 entries."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(indices, offsets, per_sample_weights)
        if not torch.is_grad_enabled():
            return super().forward(indices, offsets, per_sample_weights)
        return _LookUpThenUpdate.apply(self.anchor, per_sample_weights, self, indices, offsets)

    def _update(
        self, request: Request, gradient: torch.Tensor, wants_weight_gradient: bool
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Returns the gradients of the anchor and of the per-sample weights."""
        scaler = self.grad_scaler
        self._check_wrappers(self, scaler)
        if scaler is None or not scaler.is_enabled():
            return None, self._step(request, gradient, wants_weight_gradient)
        scale = scaler.scale(gradient.new_ones((), dtype=torch.float32))  # get_scale() would wait for a GPU
        unscaled = gradient.float() / scale  # in fp16 it would underflow
        zero_or_nan = unscaled.sum() * 0
        request = request._replace(indices=request.indices.masked_fill(zero_or_nan.isnan(), PRUNED))
        weight_gradient = self._step(request, unscaled, wants_weight_gradient)
        return zero_or_nan, None if weight_gradient is None else weight_gradient * scale

    def _step(self, request: Request, gradient: torch.Tensor, wants_weight_gradient: bool) -> torch.Tensor | None:
        if (kernel := self._backward_kernels.get(gradient.dtype)) is None:
            lookup = dataclasses.replace(self.lookup, output_dtype="fp32")
            kernel = self._build_backward_kernel(lookup if gradient.dtype == torch.float32 else self.lookup)
            self._backward_kernels[gradient.dtype] = kernel
        seed = (self._seed * _SEED_STRIDE + self.steps) % _SEED_LIMIT
        vars(self)["steps"] += 1  # a module's __setattr__ takes longer than a small batch
        return kernel(request, gradient, self._optimizer, seed, wants_weight_gradient)

    def _build_backward_kernel(self, lookup: Lookup) -> BackwardKernel:
        job = self.tables, self.feature_tables, lookup, self.state, self.state_offsets
        if self.tables.device.type != "cpu":
            from kbench.embeddings.gpu.backward import GpuBackward

            return GpuBackward(*job)
        from kbench.embeddings.cpu.backward import CpuBackward

        return CpuBackward(*job)

    def _weight_gradient_alone(self, request: Request, gradient: torch.Tensor) -> torch.Tensor:
        """For rows that must not change. It is the slope of a lookup that is linear in weights."""
        features = len(self.feature_tables)
        weights = self.split_embedding_weights()
        lengths = request.offsets.diff().view(features, -1)
        gradients = gradient.float().split([weights[table].shape[1] for table in self.feature_tables], dim=1)
        parts = []
        for table, indices, own_lengths, own_gradient in zip(
            self.feature_tables, request.indices_by_table(features), lengths, gradients, strict=True
        ):
            if self.lookup.pooling == "mean":
                own_gradient = own_gradient / own_lengths[:, None]
            is_inside = (indices >= 0) & (indices < len(weights[table]))
            products = weights[table][indices * is_inside] * own_gradient.repeat_interleave(own_lengths, dim=0)
            parts.append(products.sum(dim=1).where(is_inside, 0))
        return torch.cat(parts)

    def _use(self, tables: Tables) -> None:
        self.tables = tables
        self._kernels = {}
        self._backward_kernels = {}
        for table in range(len(tables.specs)):  # without padding, so that a checkpoint loads on any device
            self.register_buffer(f"rows_{table}", tables.rows(table))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "TrainableBags":
        super()._apply(fn, recurse)
        device = self.tables.device
        if self.state.device != device:
            self.state = _zeroed_state(len(self.state), device).copy_(self.state)
            self.anchor = torch.nn.Parameter(torch.zeros((), device=device), self.anchor.requires_grad)
        return self

    def _layout_texts(self) -> list[str]:
        return list(map(layout_text, self.tables.specs))  # its rows are saved without padding

    def get_extra_state(self) -> torch.Tensor:
        """So that a resumed run steps and rounds as the unbroken one would. As bytes, which no cast to fp16 meets."""
        packed = _PROGRESS.pack(self._seed % _SEED_LIMIT, self.steps, self._optimizer.learning_rate)
        return torch.tensor(list(packed), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: torch.Tensor) -> None:
        self._seed, self.steps, learning_rate = _PROGRESS.unpack(bytes(state.tolist()))
        self.set_learning_rate(learning_rate)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the scaler would keep an old scale."""
        fresh: dict[str, Any] = {"_backward_kernels": {}, "grad_scaler": None, "_check_wrappers": WrapperCheck()}
        return super().__getstate__() | fresh

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._optimizer}"


class _LookUpThenUpdate(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        anchor: torch.Tensor,
        weights: torch.Tensor | None,
        bags: TrainableBags,
        indices: torch.Tensor,
        offsets: torch.Tensor,
    ) -> torch.Tensor:
        context.bags, context.steps = bags, bags.steps
        context.save_for_backward(
            indices.contiguous(), offsets.contiguous(), None if weights is None else weights.contiguous()
        )
        return EmbeddingBags.forward(bags, indices, offsets, weights)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise BadInputError("TrainableBags updates its rows in the backward pass, so create_graph cannot be used")
        request, bags = Request(*context.saved_tensors), context.bags
        updates_rows, wants_weight_gradient = context.needs_input_grad[:2]
        if wants_weight_gradient:
            if bags.steps != context.steps:
                raise BadInputError(
                    "a step has changed the rows since this lookup, so its per_sample_weights would get a wrong "
                    "gradient; look all features up in one call, with feature_tables, and run its backward pass once"
                )
            # torch.autograd.grad may have come here for the weights alone.
            updates_rows = updates_rows and is_gradient_wanted(context.next_functions[0][0])
        if updates_rows:
            return *bags._update(request, gradient.contiguous(), wants_weight_gradient), None, None, None
        return None, bags._weight_gradient_alone(request, gradient), None, None, None


def split_weights(tables: Tables) -> list[torch.Tensor]:
    """Views of the values in tables of fp32 or fp16 rows."""
    return [
        tables.rows(table).view(getattr(torch, TORCH_DTYPE_NAMES[spec.row_type]))
        for table, spec in enumerate(tables.specs)
    ]


def _zeroed_state(size: int, device: torch.device) -> torch.Tensor:
    return zeroed_bytes(4 * max(1, size), device).view(torch.float32)  # never empty, so that it has an address


def _check_trainable(tables: Sequence[TableSpec] | Tables, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer | None):
        raise BadInputError(f"the optimizer must be a kbench.embeddings.Optimizer, not {optimizer!r}")
    for spec in tables.specs if isinstance(tables, Tables) else tables:
        if isinstance(spec, TableSpec) and spec.row_type not in TRAINABLE_ROW_TYPES:
            raise BadInputError(f"{spec.row_type} rows cannot be trained; use TableSpec(rows, dim, 'fp32') or 'fp16'")
    if isinstance(tables, Tables) and any(remapping is not None for remapping in tables.remappings):
        raise BadInputError("pruned tables cannot be trained")
