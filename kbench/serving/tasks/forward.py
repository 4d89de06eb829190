"""Tensors in, tensors out, for any model."""

import dataclasses
from typing import Annotated, Any

import msgspec
import torch

from kbench.errors import BadInputError
from kbench.models.load import load_model, model_params
from kbench.models.model import Model, map_tensors, tensors_in
from kbench.models.spec import BUILT_IN, HUGGING_FACE_PREFIX
from kbench.results.result import Params
from kbench.serving.agreement import outputs_agree
from kbench.serving.config import EndpointConfig
from kbench.serving.limits import MAX_BATCH_SIZE, MAX_OUTPUT_NUMBERS
from kbench.serving.schemas import BenchmarkRequest, ForwardRequest, decode_body
from kbench.serving.tasks.task import Task, Work
from kbench.timing.device import Device


class Forward(Task):
    """A request gives one array for each tensor of the model's example inputs, in their order and shapes."""

    request_type = ForwardRequest

    def __init__(self, config: EndpointConfig, device: Device) -> None:
        spec = config.spec
        model = load_model(spec, device.torch_device)
        self._is_row_wise = _is_row_wise(model, device)
        if not self._is_row_wise and config.batch_size > 1:
            try:
                model = load_model(dataclasses.replace(spec, batch_size=config.batch_size), device.torch_device)
            except BadInputError as error:
                raise BadInputError("batch_size: this model's rows depend on each other, so it must be 1") from error
        self._model, self._example = model, model.inputs()
        self._tensors = tensors_in(self._example)
        self._most_rows = _most_rows(model, device) if self._is_row_wise else model.batch_size or 1
        self.params = model_params(spec, model)
        # On a GPU, a token beyond the table would break the device for every caller.
        tables = [module.num_embeddings for module in model.module.modules() if isinstance(module, torch.nn.Embedding)]
        takes_tokens = tables and (spec.name in BUILT_IN or spec.name.startswith(HUGGING_FACE_PREFIX))
        self._vocabulary = _vocabulary(model, max(tables)) if takes_tokens else None

    def prepare(self, request: Any) -> Work:
        if len(request.inputs) != len(self._tensors):
            shapes = ", ".join(map(self._shape_text, self._tensors))
            raise BadInputError(f"inputs: this model takes a list of {len(self._tensors)}, with shapes {shapes}")
        tensors = [self._tensor(number, given) for number, given in enumerate(request.inputs)]
        if not self._is_row_wise:
            remaining = iter(tensors)
            inputs = map_tensors(lambda _: next(remaining), self._example)
            return Work(inputs=inputs, rows=self._model.batch_size or 1, batch_key=object())
        if len({len(tensor) for tensor in tensors}) > 1:
            raise BadInputError("inputs: all must have the same number of rows")
        return Work(inputs=tuple(tensors), rows=len(tensors[0]))

    def predict(self, *inputs: Any) -> Any:
        return tensors_in(self._model.module(*inputs))

    def reply(self, work: Work, outputs: Any) -> dict[str, Any]:
        return {"outputs": [tensor.tolist() for tensor in outputs]}

    def example(self) -> Work:
        return Work(inputs=self._example, rows=self._model.batch_size or 1)

    def benchmark_params(self, options: BenchmarkRequest) -> Params:
        if not self._is_row_wise and options.batch_size not in (None, self._most_rows):
            raise BadInputError(f"batch_size: this model takes only {self._most_rows}; the config file sets that")
        if (options.batch_size or 1) > self._most_rows:
            raise BadInputError(f"batch_size: this model's outputs are so large that {self._most_rows} is the most")
        return super().benchmark_params(options)

    def dummy_request(self, options: BenchmarkRequest, seed: int) -> Any:
        tensors: list[Any] = tensors_in(self._model.inputs(seed))
        if self._is_row_wise:
            tensors = [tensor[torch.arange(options.batch_size or 1) % len(tensor)] for tensor in tensors]
        return ForwardRequest(inputs=tensors)

    def _tensor(self, number: int, given: msgspec.Raw | torch.Tensor) -> torch.Tensor:
        if isinstance(given, torch.Tensor):
            return given
        example = self._tensors[number]
        shape = self._element_type(example.dtype)
        for dimension, size in reversed(list(enumerate(example.shape))):
            least, most = (1, self._most_rows) if self._is_row_wise and dimension == 0 else (size, size)
            shape = Annotated[list[shape], msgspec.Meta(min_length=least, max_length=most)]  # type: ignore[valid-type]
        try:
            return torch.tensor(decode_body(given, shape, f"$.inputs[{number}]"), dtype=example.dtype)
        except BadInputError as error:
            raise BadInputError(f"{error}; its shape is {self._shape_text(example)}") from error

    def _element_type(self, dtype: torch.dtype) -> Any:
        if dtype == torch.bool:
            return bool
        if dtype.is_floating_point or dtype.is_complex:
            return float
        least, most = (
            (0, self._vocabulary - 1) if self._vocabulary else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        return Annotated[int, msgspec.Meta(ge=least, le=most)]

    def _shape_text(self, example: torch.Tensor) -> str:
        sizes = ["rows", *example.shape[1:]] if self._is_row_wise else example.shape
        return f"[{', '.join(map(str, sizes))}]"


def _vocabulary(model: Model, largest_table: int) -> int:
    config = getattr(getattr(model.module, "inner", None), "config", None)
    return getattr(config.get_text_config(), "vocab_size", largest_table) if config else largest_table


def _most_rows(model: Model, device: Device) -> int:
    inputs = model.inputs(0, device.torch_device)
    with torch.no_grad():
        numbers = sum(tensor.numel() for tensor in tensors_in(model.module(*inputs)))
    rows = len(inputs[0])
    return max(rows, min(MAX_BATCH_SIZE, rows * MAX_OUTPUT_NUMBERS // max(numbers, 1)))


def _is_row_wise(model: Model, device: Device) -> bool:
    """Whether a row's outputs stay the same beside other rows. Only then may strangers share a batch."""
    inputs = model.inputs(0, device.torch_device)
    if not inputs or not all(isinstance(tensor, torch.Tensor) and tensor.dim() for tensor in inputs):
        return False
    rows = len(inputs[0])
    if any(len(tensor) != rows for tensor in inputs):
        return False
    others = [tensor + 1 if tensor.is_floating_point() else tensor.flip(-1) for tensor in inputs]
    with torch.no_grad():
        alone = [
            map_tensors(torch.clone, tensors_in(model.module(*map(torch.clone, given)))) for given in (inputs, others)
        ]
        try:
            together = tensors_in(model.module(*map(torch.cat, zip(inputs, others, strict=True))))
            if any(len(tensor) != 2 * rows for tensor in together):
                return False
        except Exception:  # it takes one batch size only
            return False
    return outputs_agree(alone, [[tensor[:rows] for tensor in together], [tensor[rows:] for tensor in together]])
