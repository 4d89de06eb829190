"""Tensors in, tensors out, for any model."""

import dataclasses
from typing import Annotated, Any

import msgspec
import torch

from kbench.embeddings.bags import EmbeddingBags
from kbench.embeddings.requests import find_offset_fault
from kbench.errors import BadInputError
from kbench.models.choose import load_model, model_params
from kbench.models.model import Model
from kbench.models.spec import BUILT_IN, HUGGING_FACE_PREFIX
from kbench.results.result import Params
from kbench.serving.config import EndpointConfig
from kbench.serving.schemas import BenchmarkRequest, ForwardRequest, decode_body
from kbench.serving.tasks.task import Task, Work
from kbench.serving.tasks.trials import check_outputs_can_be_sent, is_row_wise, most_rows
from kbench.timing.devices.device import Device
from kbench.torch_private import map_tensors, tensors_in


class Forward(Task):
    """A request gives one array for each tensor of the model's example inputs, in their order and shapes."""

    request_type = ForwardRequest

    def __init__(self, config: EndpointConfig, device: Device) -> None:
        spec = config.spec
        model = load_model(spec, device.torch_device)
        check_outputs_can_be_sent(model, device)
        self._is_row_wise = is_row_wise(model, device)
        if not self._is_row_wise and config.batch_size > 1:
            try:
                model = load_model(dataclasses.replace(spec, batch_size=config.batch_size), device.torch_device)
            except BadInputError as error:
                raise BadInputError("batch_size: this model's rows depend on each other, so it must be 1") from error
        self._model, self._example = model, model.inputs()
        self._tensors = tensors_in(self._example)
        self._most_rows = most_rows(model, device) if self._is_row_wise else model.batch_size or 1
        self.params = model_params(spec, model)
        self._id_limits = _id_limits(spec.name, model, len(self._tensors))
        self._takes_offsets = spec.name == "dlrm"

    def prepare(self, request: Any) -> Work:
        if len(request.inputs) != len(self._tensors):
            shapes = ", ".join(map(self._shape_text, self._tensors))
            raise BadInputError(f"inputs: this model takes a list of {len(self._tensors)}, with shapes {shapes}")
        tensors = [self._tensor(number, given) for number, given in enumerate(request.inputs)]
        if self._takes_offsets and (fault := find_offset_fault(tensors[2], len(tensors[1]))):
            raise BadInputError(f"inputs[2]: {fault}")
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
        shape = self._element_type(example.dtype, self._id_limits[number])
        for dimension, size in reversed(list(enumerate(example.shape))):
            least, most = (1, self._most_rows) if self._is_row_wise and dimension == 0 else (size, size)
            shape = Annotated[list[shape], msgspec.Meta(min_length=least, max_length=most)]  # type: ignore[valid-type]
        try:
            return torch.tensor(decode_body(given, shape, f"$.inputs[{number}]"), dtype=example.dtype)
        except BadInputError as error:
            raise BadInputError(f"{error}; its shape is {self._shape_text(example)}") from error

    def _element_type(self, dtype: torch.dtype, id_limit: int | None) -> Any:
        if dtype == torch.bool:
            return bool
        if dtype.is_floating_point or dtype.is_complex:
            return float
        least, most = (0, id_limit - 1) if id_limit else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        return Annotated[int, msgspec.Meta(ge=least, le=most)]

    def _shape_text(self, example: torch.Tensor) -> str:
        sizes = ["rows", *example.shape[1:]] if self._is_row_wise else example.shape
        return f"[{', '.join(map(str, sizes))}]"


def _id_limits(name: str, model: Model, input_count: int) -> list[int | None]:
    """For each input, the rows of the table that its whole numbers look up, where kbench knows that.

    An id past the limit would make dlrm read a wrong row, and would leave a GPU unusable for every caller.
    """
    parts = list(model.module.modules())
    if name == "dlrm":
        [bags] = (part for part in parts if isinstance(part, EmbeddingBags))
        return [None, min(bags.tables.index_limits), None]
    tables = [part.num_embeddings for part in parts if isinstance(part, torch.nn.Embedding)]
    if not tables or not (name in BUILT_IN or name.startswith(HUGGING_FACE_PREFIX)):
        return [None] * input_count
    config = getattr(getattr(model.module, "inner", None), "config", None)
    return [getattr(config.get_text_config(), "vocab_size", max(tables)) if config else max(tables)] * input_count
