"""What a Triton model takes and gives, whichever protocol carries it."""

from typing import Any

import msgspec

from kbench.errors import BadInputError
from kbench.llm.exchange import Exchange, Prompt, told
from kbench.llm.settings import GenerationSettings, without_nulls
from kbench.results.result import Notice

DEFAULT_MODEL = "ensemble"
# Sent only to a model that has an input of that name.
_WHERE_TAKEN = {
    "bad_words": "",
    "stop_words": "",
    "beam_width": 1,
    "exclude_input_in_output": True,
    "return_num_output_tokens": True,
}


class Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int] = []


# Assumed if the server gives no metadata. It may only have closed that route; any other fault shows in the requests.
USUAL_INPUTS = [
    Tensor("text_input", "BYTES", [1, 1]),
    Tensor("max_tokens", "INT32", [1, 1]),
    Tensor("stream", "BOOL", [1, 1]),
]


class TritonModel:
    """TensorRT-LLM has an input for each setting; the vLLM backend takes them as JSON in `sampling_parameters`."""

    def __init__(self, inputs: list[Tensor], generation: GenerationSettings, streams: bool) -> None:
        self.inputs = {tensor.name: tensor for tensor in inputs}
        self.streams = streams
        if "text_input" not in self.inputs:
            raise BadInputError(f"--model: it has no input called text_input, only {list(self.inputs)}")
        usual = {**_WHERE_TAKEN, "stream": streams, "streaming": streams}
        self._fields = {name: value for name, value in usual.items() if name in self.inputs}
        self._fields |= generation.sampling() | generation.extra_body

    def values(self, prompt: Prompt) -> dict[str, Any]:
        """The request's values by name. Those that the model has no input for are sent as request parameters."""
        values = without_nulls({"text_input": prompt.text, "max_tokens": prompt.output_tokens, **self._fields})
        if "sampling_parameters" in self.inputs:
            sampling = {name: values.pop(name) for name in list(values) if name not in self.inputs}
            values.setdefault("sampling_parameters", msgspec.json.encode(sampling).decode())
        return values

    def notices(self) -> list[Notice]:
        strays = [name for name in self.values(Prompt("", 1)) if name not in self.inputs]
        message = f"the model has no input for {', '.join(strays)}; sent as request parameters, which it may ignore"
        return [Notice("not_an_input", message)] if strays else []


def record_response(exchange: Exchange, prompt: Prompt, time_s: float, text: str, tokens: int | None) -> None:
    """`tokens` is this response's own count, from a model with the output `num_output_tokens`."""
    if tokens := told(tokens):
        exchange.output_tokens = (exchange.output_tokens or 0) + tokens
        exchange.finish_s = time_s
    if not exchange.streamed:
        text = text.removeprefix(prompt.text)  # TensorRT-LLM repeats it by default
    if text:
        if not exchange.chunk_times_s:
            exchange.first_chunk_tokens = exchange.output_tokens
        exchange.add_chunk(time_s, text)
