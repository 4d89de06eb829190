"""Prompts from files: one text, or many rows as a JSON list or JSON Lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from kbench.errors import BadInputError, blaming
from kbench.files import PathLike

MAX_FILE_BYTES = 10**9
MAX_OUTPUT_TOKENS = 10**7
_LENGTH_KEYS = ("output_len", "output_tokens", "output_length", "max_tokens")
_Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_OUTPUT_TOKENS)]
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files joined with `cat` keep their byte order marks


class DatasetRow(NamedTuple):
    prompt: str
    output_tokens: int | None = None


def read_prompt(path: PathLike) -> DatasetRow:
    text = _read_text(path).replace("\r\n", "\n").rstrip("\n")
    if not text.strip():
        raise BadInputError(f"{path} is empty")
    return DatasetRow(text)


def read_dataset(path: PathLike) -> list[DatasetRow]:
    rows = []
    try:
        for number, entry in enumerate(_entries(_read_text(path)), 1):
            with blaming(f"{path}, row {number}"):
                rows.append(_row(entry))
    except BadInputError:
        raise
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{path} is neither a JSON list nor JSON Lines: {error}") from error
    if not rows:
        raise BadInputError(f"{path} has no rows")
    return rows


def _read_text(path: PathLike) -> str:
    try:
        with Path(path).open("rb") as file:
            too_large = Path(path).stat().st_size > MAX_FILE_BYTES
            content = b"" if too_large else file.read(MAX_FILE_BYTES + 1)  # a pipe has no size
        if too_large or len(content) > MAX_FILE_BYTES:
            raise BadInputError(f"{path} is over 1 GB; take a sample of it")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInputError(f"{path} is not UTF-8 text (byte {error.start:,}); save it as UTF-8") from error


def _entries(text: str) -> Iterator[Any]:
    """The values in `text`, however they are spread over lines, with lists opened."""
    decoder, position = json.JSONDecoder(strict=False), 0
    while found := _NEXT_VALUE.search(text, position):
        value, position = decoder.raw_decode(text, found.start())
        yield from value if isinstance(value, list) else [value]


def _row(entry: Any) -> DatasetRow:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise BadInputError('it is not of the form {"prompt": "...", "output_len": 100}')
    fields = {key.strip().lower(): value for key, value in entry.items()}
    if "prompt" not in fields:
        hint = "; servers are sent text, so use llmperf's vllm_output.json" if "input_ids" in fields else ""
        raise BadInputError(f'it has no "prompt"; its keys are {list(entry)[:8]}{hint}')
    prompt = fields["prompt"]
    if not isinstance(prompt, str) or not prompt.strip():
        raise BadInputError('"prompt" must be text, and not empty')
    prompt = prompt.encode(errors="replace").decode()  # scraped chats hold halves of emoji, which UTF-8 cannot carry
    key = next((key for key in _LENGTH_KEYS if fields.get(key) is not None), None)
    try:
        return DatasetRow(prompt, msgspec.convert(fields[key], _Length, strict=False) if key else None)
    except msgspec.ValidationError as error:
        raise BadInputError(f'"{key}" must be a whole number from 1 to {MAX_OUTPUT_TOKENS:,}') from error
