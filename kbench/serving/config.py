"""The server's YAML file, with DeepSparse's keys. Imports no torch."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import yaml
from msgspec import Meta, Struct

from kbench.errors import BadInputError
from kbench.models.spec import HUGGING_FACE_PREFIX, ModelSpec
from kbench.serving.limits import MAX_BATCH_SIZE
from kbench.serving.settings import MAX_WORKERS

_MAX_CONFIG_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
Place = Sequence[str | int]


class ModelOptions(Struct, forbid_unknown_fields=True):
    dtype: Literal["fp32", "fp16", "bf16"] | None = None
    sequence_length: Annotated[int, Meta(ge=1)] | None = None


class EndpointConfig(Struct, forbid_unknown_fields=True):
    task: str
    model: str
    name: str | None = None
    batch_size: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)] = 1
    middlewares: list[Literal["TimerMiddleware"]] | None = None
    kwargs: ModelOptions | None = None

    @property
    def spec(self) -> ModelSpec:
        options = self.kwargs or ModelOptions()
        return ModelSpec(self.model, None, options.sequence_length, options.dtype)


class ServerConfig(Struct, forbid_unknown_fields=True):
    endpoints: Annotated[list[EndpointConfig], Meta(min_length=1)]
    num_cores: Annotated[int, Meta(ge=1)] | None = None
    num_workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] | None = None
    max_queue_size: Annotated[int, Meta(ge=1)] = 256


TASKS = ("text_generation", "image_classification", "forward")
_SECTIONS: dict[str | None, type[Struct]] = {None: ServerConfig, "endpoints": EndpointConfig, "kwargs": ModelOptions}


class _MistakeError(Exception):
    def __init__(self, place: Place, problem: str, node: yaml.Node | None = None) -> None:
        self.place, self.problem, self.node = place, problem, node


def read_config(path: Path) -> ServerConfig:
    """Every endpoint comes back with a name. A mistake is named with its line and its key."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_CONFIG_BYTES + 1)
        if len(content) > _MAX_CONFIG_BYTES:
            raise BadInputError(f"{path} is over 1 MiB, too large for a config file")
        root = yaml.compose(content, yaml.SafeLoader)
        if root is None:
            raise BadInputError(f"{path} is empty; it needs `endpoints`, each with a `task` and a `model`")
        _check_keys(root, [], None)
        return _checked(yaml.safe_load(content))
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except BadInputError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # an impossible date is a ValueError
        raise BadInputError(f"{path}: not valid YAML in UTF-8: {str(error).splitlines()[0]}") from error
    except _MistakeError as mistake:
        line_number = (mistake.node or _node_at(root, mistake.place)).start_mark.line + 1
        key = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in mistake.place).lstrip(".")
        raise BadInputError(f"{path}, line {line_number}: {key or 'the top level'}: {mistake.problem}") from None


def _check_keys(node: yaml.Node, place: Place, section: str | None) -> None:
    """Checks the YAML nodes: they know their lines, and still show a key that was repeated."""
    if not isinstance(node, yaml.MappingNode):
        return
    known, seen = _SECTIONS[section].__struct_fields__, set()
    for key_node, value in node.value:
        key = str(key_node.value)
        if key == "<<":
            continue
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            cure = f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
            raise _MistakeError([*place, key], f"unknown key; {cure}", key_node)
        if key in seen:
            raise _MistakeError([*place, key], "given twice", key_node)
        seen.add(key)
        if key == "endpoints" and isinstance(value, yaml.SequenceNode):
            for number, entry in enumerate(value.value):
                _check_keys(entry, [*place, key, number], key)
        elif key == "kwargs":
            _check_keys(value, [*place, key], key)


def _node_at(node: Any, place: Place) -> yaml.Node:
    """The node of a key. For a key that came from a YAML merge, the nearest node above it."""
    for step in place:
        if isinstance(node, yaml.MappingNode):
            node = next((value for key, value in node.value if key.value == step), node)
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            node = node.value[step]
    return node


def _checked(document: Any) -> ServerConfig:
    try:
        config = msgspec.convert(document, ServerConfig, strict=False)
    except msgspec.ValidationError as error:
        problem, _, location = str(error).partition(" - at `$")
        place = [int(step) if step.isdigit() else step for step in re.findall(r"\w+", location)]
        if "enum" in problem:
            problem += "; the only one is TimerMiddleware" if "middlewares" in place else "; use fp32, fp16 or bf16"
        raise _MistakeError(place, problem[0].lower() + problem[1:]) from error
    names: set[str] = set()
    for number, endpoint in enumerate(config.endpoints):
        endpoint.name = endpoint.name or f"{endpoint.task}-{number}"
        endpoint.task = endpoint.task.replace("-", "_")
        if mistake := _mistake_in(endpoint, names):
            raise _MistakeError(["endpoints", number, mistake[0]], mistake[1])
        names.add(endpoint.name)
    return config


def _mistake_in(endpoint: EndpointConfig, taken_names: set[str]) -> tuple[str, str] | None:
    if endpoint.task not in TASKS:
        return "task", f"{endpoint.task!r} is none of {', '.join(TASKS)}"
    if not _NAME.fullmatch(endpoint.name or ""):
        return "name", "a name is part of a URL, and holds only letters, digits, _, - and ."
    if endpoint.name in taken_names:
        return "name", f"an earlier endpoint is called {endpoint.name} too"
    if endpoint.model.startswith("zoo:"):
        return "model", "kbench runs PyTorch models, not SparseZoo's; name one as hf:ORG/MODEL"
    if endpoint.task == "text_generation" and not endpoint.model.startswith(HUGGING_FACE_PREFIX):
        return "model", "text_generation needs hf:ORG/MODEL or hf:FOLDER"
    try:
        ModelSpec(endpoint.model)
    except BadInputError as error:
        return "model", str(error)
    try:
        endpoint.spec  # noqa: B018
    except BadInputError:
        return "kwargs", f"{endpoint.model} takes no sequence_length"
    return None
