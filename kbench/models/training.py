"""A training step: forward, the loss, backward, and the optimizer's step."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd.profiler import record_function

from kbench.embeddings.training.bags import TrainableBags
from kbench.errors import BadInputError
from kbench.models.anatomy import MODULE_PREFIX, PHASE_PREFIX
from kbench.models.model import Model, output_tensors
from kbench.models.spec import DTYPES, LEARNING_RATE, ModelSpec
from kbench.torch_private import tensors_in

_MOMENTUM = 0.9
_LOSS_SCALE, _NEVER = 128.0, 1 << 30
# How often an update reads or writes the size of the weights: the gradient once, the weight and each state twice.
_UPDATE_PASSES = {"adamw": 7, "sgd": 5}


class Update:
    """The optimizer of a module, which all variants of that module share."""

    def __init__(self, module: torch.nn.Module, spec: ModelSpec, in_graph: bool) -> None:
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        if not weights:
            raise BadInputError(f"--mode train: {spec.name} has no weight that takes a gradient")
        tables = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        sparse = {part.weight for part in module.modules() if isinstance(part, tables) and part.sparse}
        self._name, self._dense = spec.optimizer, [weight for weight in weights if weight not in sparse]
        self.optimizers: list[torch.optim.Optimizer] = []
        if self._dense and spec.optimizer == "adamw":
            self.optimizers.append(torch.optim.AdamW(self._dense, LEARNING_RATE, fused=True, capturable=in_graph))
        elif self._dense:
            self.optimizers.append(torch.optim.SGD(self._dense, LEARNING_RATE, _MOMENTUM, fused=True))
        if sparse:  # fused optimizers take no sparse gradient
            self.optimizers.append(torch.optim.SGD([weight for weight in weights if weight in sparse], LEARNING_RATE))
        for part in module.modules():
            if getattr(part, "track_running_stats", False):
                part.momentum = 0.0  # type: ignore[assignment]  # a batch norm's statistics stay, as the weights do

    def state(self) -> list[torch.Tensor]:
        return tensors_in([list(optimizer.state.values()) for optimizer in self.optimizers])

    def moved_bytes(self) -> dict[str, int]:
        """By the name of its operator. Only the weights that have had a gradient have a state."""
        updated = [weight for weight in self._dense if self.optimizers[0].state.get(weight)]
        return {f"aten::_fused_{self._name}_": _UPDATE_PASSES[self._name] * sum(weight.nbytes for weight in updated)}


class TrainingStep:
    def __init__(
        self, model: Model, forward: Callable[..., Any], update: Update, spec: ModelSpec, device: torch.device
    ) -> None:
        """`forward` is the model's module, or that module compiled."""
        self._model, self._forward, self._update, self._device_type = model, forward, update, device.type
        self._autocast_dtype = getattr(torch, DTYPES[spec.dtype]) if spec.dtype and spec.uses_autocast else None
        # fp16 needs its loss scaled. The scale never grows, since a step whose gradients overflow is skipped.
        self._scaler = torch.amp.GradScaler(
            device.type, _LOSS_SCALE, growth_interval=_NEVER, enabled=spec.dtype == "fp16"
        )
        self._bags = [part for part in model.module.modules() if isinstance(part, TrainableBags)]

    def __call__(self, *inputs: Any) -> torch.Tensor:
        for bags in self._bags:  # variants of a model share them
            bags.grad_scaler = self._scaler
        with torch.enable_grad():
            with record_function(f"{PHASE_PREFIX}forward"):
                loss = self._loss(self._output(inputs), inputs[-1])
            with record_function(f"{PHASE_PREFIX}backward"):
                self._scaler.scale(loss).backward()
        with record_function(f"{PHASE_PREFIX}optimizer"):
            for optimizer in self._update.optimizers:
                self._scaler.step(optimizer)
                optimizer.zero_grad()
            self._scaler.update()
            return loss.detach()

    def output_without_dropout(self, *inputs: Any) -> Any:
        self._model.module.eval()
        try:
            return self._output(inputs)
        finally:
            self._model.module.train()

    def _output(self, inputs: tuple[Any, ...]) -> Any:
        arguments = inputs[:-1] if self._model.criterion else inputs
        if self._autocast_dtype is None:
            return self._forward(*arguments)
        with torch.autocast(self._device_type, self._autocast_dtype):
            return self._forward(*arguments)

    def _loss(self, output: Any, target: Any) -> torch.Tensor:
        with record_function(f"{MODULE_PREFIX}loss"):
            return self._model.criterion(output.float(), target) if self._model.criterion else _loss_from(output)


def _loss_from(output: Any) -> torch.Tensor:
    """The model's own loss, or else a stand-in that sends a gradient back through every output."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    trained = [tensor for tensor in output_tensors(output if named is None else named) if tensor.requires_grad]
    if not trained:
        raise BadInputError("--mode train: no output of the model depends on a weight that takes a gradient")
    if named is not None:
        losses = [tensor.mean() if tensor.dim() else tensor for tensor in trained]
    elif trained[0].dim() == 0:
        losses = [tensor for tensor in trained if tensor.dim() == 0]
    else:
        losses = [(tensor.float() - 1).square().mean() for tensor in trained]
    return sum(losses[1:], losses[0])
