"""Text generation, by transformers' own `generate`."""

import random
import string
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import torch

from kbench.errors import BadInputError
from kbench.models.choose import model_params
from kbench.models.hugging_face import load_pretrained
from kbench.models.model import Inputs, Model
from kbench.models.spec import HUGGING_FACE_PREFIX
from kbench.results.result import Params
from kbench.serving.config import EndpointConfig
from kbench.serving.limits import MAX_PROMPT_CHARACTERS, MAX_TOKENS
from kbench.serving.schemas import BenchmarkRequest, GenerationRequest, decode_body
from kbench.serving.tasks.task import Task, Work
from kbench.timing.devices.device import Device

_GREEDY_BELOW = 1e-3  # dividing by a lower temperature overflows the logits
_PROFILED_TOKENS = 4
_CONTEXT_TOKENS = 4  # enough for any one character
_PROMPT_KEYS = ("prompt", "sequences")


class Sampling(NamedTuple):
    max_new_tokens: int
    temperature: float
    top_p: float
    top_k: int
    ignore_eos: bool


@dataclass
class TokenSequence:
    prompt: list[int]
    tokens: list[int]
    finish_reason: str | None = None


@dataclass(eq=False, kw_only=True)
class GenerationWork(Work):
    sequences: list[TokenSequence]
    batch_key: Sampling
    on_token: Callable[[int], object] | None = None  # called on a worker's thread

    @property
    def can_run_again(self) -> bool:
        return not any(row.tokens for row in self.sequences)


class TextGeneration(Task):
    request_type = GenerationRequest

    def __init__(self, config: EndpointConfig, device: Device) -> None:
        spec, name = config.spec, config.model.removeprefix(HUGGING_FACE_PREFIX)
        self._model = load_pretrained(name, spec.dtype).eval().to(device.torch_device)
        if not self._model.can_generate() or self._model.main_input_name != "input_ids":
            raise BadInputError(f"model: {config.model} does not generate text from text")
        import transformers

        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.params = model_params(spec, Model(self._model, lambda _: (), None))
        positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or MAX_TOKENS
        self._context_tokens = min(positions, spec.sequence_length or positions)
        self._vocabulary = self._model.get_input_embeddings().num_embeddings
        own = self._model.generation_config
        ends = own.eos_token_id if own.eos_token_id is not None else self._tokenizer.eos_token_id
        self._end_tokens = set(ends if isinstance(ends, list) else [ends])
        # Only the request says how to sample, and _Steps says when a row ends. A model's own file would add beams,
        # penalties and lengths.
        kept = ("bos_token_id", "decoder_start_token_id", "forced_bos_token_id")
        self._model.generation_config = transformers.GenerationConfig(**{key: getattr(own, key, None) for key in kept})

    def prepare(self, request: Any, tokens_field: str = "max_new_tokens") -> GenerationWork:
        if (request.prompt is None) == (request.sequences is None):
            raise BadInputError("prompt: give either prompt or sequences")
        given = request.sequences if request.prompt is None else request.prompt
        texts = [given] if isinstance(given, str) else given
        if sum(map(len, texts)) > MAX_PROMPT_CHARACTERS:
            raise BadInputError(f"prompt: a request may hold {MAX_PROMPT_CHARACTERS:,} characters")
        prompts = self._tokenizer(texts, verbose=False)["input_ids"]
        if not all(prompts) or max(map(max, prompts)) >= self._vocabulary:
            raise BadInputError("prompt: it is empty, or holds a token that the model lacks")
        longest, new = max(map(len, prompts)), request.max_new_tokens
        length = max(longest, new + 1) if self._model.config.is_encoder_decoder else longest + new
        if length > self._context_tokens:
            raise BadInputError(
                f"prompt has {longest:,} tokens and {tokens_field} is {new:,}, "
                f"but this model takes {self._context_tokens:,} in all"
            )
        if len(prompts) * length > MAX_TOKENS:
            raise BadInputError(f"prompt and {tokens_field}: a request may come to {MAX_TOKENS:,} tokens")
        sampling = Sampling(new, request.temperature, request.top_p, max(request.top_k, 0), request.ignore_eos)
        if sampling.temperature < _GREEDY_BELOW:
            sampling = sampling._replace(temperature=0, top_p=1, top_k=0)
        rows = [TokenSequence(prompt, []) for prompt in prompts]
        return GenerationWork(inputs=(), rows=len(rows), sequences=rows, batch_key=sampling)

    def collate(self, works: Sequence[Any]) -> Inputs:
        prompts = [row.prompt for work in works for row in work.sequences]
        token_ids = torch.zeros(len(prompts), max(map(len, prompts)), dtype=torch.int64)
        mask = torch.zeros_like(token_ids)
        for number, prompt in enumerate(prompts):
            # A decoder continues from the last column, so its padding goes first.
            columns = slice(len(prompt)) if self._model.config.is_encoder_decoder else slice(-len(prompt), None)
            token_ids[number, columns], mask[number, columns] = torch.tensor(prompt), 1
        return token_ids, mask, works

    def predict(self, *inputs: Any) -> Any:
        token_ids, mask, works = inputs
        sampling: Sampling = works[0].batch_key
        draws = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        self._model.generate(
            input_ids=token_ids,
            attention_mask=mask,
            max_new_tokens=sampling.max_new_tokens,
            do_sample=sampling.temperature > 0,
            **(draws if sampling.temperature else {}),
            stopping_criteria=[_Steps(works, self.ends)],
        )
        return ()  # each token has come to the host already

    def reply(self, work: Any, outputs: Any) -> dict[str, Any]:
        generations = []
        for row in work.sequences:
            context, tokens = self.context_of(row), [token for token in row.tokens if not self.ends(work, token)]
            text = self.decode(context + tokens)[len(self.decode(context)) :]
            generations.append({"text": text, "finished": True, "finished_reason": row.finish_reason})
        return {"generations": generations}

    def ends(self, work: GenerationWork, token: int) -> bool:
        return token in self._end_tokens and not work.batch_key.ignore_eos

    def context_of(self, row: TokenSequence) -> list[int]:
        """Tokens to decode before the new ones, since some tokenizers drop the space at the start of a text."""
        return [] if self._model.config.is_encoder_decoder else row.prompt[-_CONTEXT_TOKENS:]

    def decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def example(self) -> Work:
        return self.prepare(GenerationRequest(prompt="a", max_new_tokens=2, ignore_eos=True))

    def benchmark_params(self, options: BenchmarkRequest) -> Params:
        if options.gen_sequence_length * (options.batch_size or 1) > MAX_PROMPT_CHARACTERS:
            raise BadInputError(f"gen_sequence_length: times batch_size, it may be {MAX_PROMPT_CHARACTERS:,}")
        settings = msgspec.structs.asdict(_dummy_settings(options))
        return {"gen_sequence_length": options.gen_sequence_length} | {
            name: settings[name] for name in Sampling._fields
        }

    def dummy_request(self, options: BenchmarkRequest, seed: int) -> Any:
        draw, length = random.Random(seed).choices, options.gen_sequence_length
        prompts = ["".join(draw(string.ascii_letters, k=length)) for _ in range(options.batch_size or 1)]
        return msgspec.structs.replace(_dummy_settings(options), prompt=prompts)

    def for_profile(self, work: Any) -> Params:
        if work.batch_key.max_new_tokens <= _PROFILED_TOKENS:
            return {}
        work.batch_key = work.batch_key._replace(max_new_tokens=_PROFILED_TOKENS)
        return {"profiled_new_tokens": _PROFILED_TOKENS}


def _dummy_settings(options: BenchmarkRequest) -> GenerationRequest:
    """A dummy prompt runs to full length, so that each request is the same amount of work."""
    if any(key in options.input_schema_kwargs for key in _PROMPT_KEYS):
        raise BadInputError("input_schema_kwargs: the benchmark makes the prompts; give gen_sequence_length")
    given = msgspec.json.encode({"ignore_eos": True} | options.input_schema_kwargs)
    return decode_body(given, GenerationRequest, "$.input_schema_kwargs")


class _Steps:
    """`generate` calls this after each step. It hands each row its token, times the step, and says which rows end."""

    def __init__(self, works: Sequence[GenerationWork], ends: Callable[[GenerationWork, int], bool]) -> None:
        self._rows = [(work, row) for work in works for row in work.sequences]
        self._works, self._ends = works, ends
        self._stage, self._since_ns = "prefill", time.perf_counter_ns()

    def __call__(self, token_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        latest = token_ids[:, -1].tolist()  # this waits for the stream, so the host's clock is right
        now_ns = time.perf_counter_ns()
        for work in self._works:
            if not all(row.finish_reason for row in work.sequences):
                work.steps_ms.setdefault(self._stage, []).append((now_ns - self._since_ns) / 1e6)
        self._stage, self._since_ns = "decode", now_ns
        for (work, row), token in zip(self._rows, latest, strict=True):
            if row.finish_reason:
                continue
            row.tokens.append(token)
            if self._ends(work, token) or work.is_abandoned:
                row.finish_reason = "stop"
            elif len(row.tokens) == work.batch_key.max_new_tokens:
                row.finish_reason = "length"
            if work.on_token:
                work.on_token(token)
        return torch.tensor([bool(row.finish_reason) for _, row in self._rows], device=token_ids.device)
