"""From a model's name to the model, ready on a device."""

import contextlib
import inspect
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from kbench.errors import BadInputError, KbenchError, describe
from kbench.imports import load_callable
from kbench.models.built_in import load_built_in
from kbench.models.hugging_face import load_hugging_face
from kbench.models.model import ByKeyword, Model
from kbench.models.spec import BUILT_IN, DEFAULT_SEQUENCE_LENGTH, DTYPES, HUGGING_FACE_PREFIX, ModelSpec
from kbench.results.result import Params
from kbench.timing.state import preserved_state
from kbench.torch_private import tensors_in

_SIGNAL_STATUSES = range(129, 160)


def load_model(spec: ModelSpec, device: torch.device) -> Model:
    """The model in evaluation mode. Random weights are the same each time."""
    start_s = time.perf_counter()
    with preserved_state(), reporting_failure(f"loading {spec.name}"):
        torch.default_generator.manual_seed(0)
        if spec.name in BUILT_IN:
            model = load_built_in(spec)
        else:
            model = load_hugging_face(spec) if spec.name.startswith(HUGGING_FACE_PREFIX) else _load_users_own(spec)
        model.dtype = getattr(torch, DTYPES[spec.dtype]) if spec.dtype else None
        with contextlib.suppress(NotImplementedError):  # an exported module has its mode built in
            model.module.eval()
        # transformers has set the type itself, keeping in fp32 the parts that need it.
        model.module.to(device, None if spec.name.startswith(HUGGING_FACE_PREFIX) else model.dtype)
    model.load_ms = (time.perf_counter() - start_s) * 1e3
    return model


def model_params(spec: ModelSpec, model: Model) -> Params:
    """What identifies a run of the model. A local path is cut to its last part."""
    location = spec.name.removeprefix(HUGGING_FACE_PREFIX)
    is_on_hub = location != spec.name and not Path(location).exists()
    weights_dtype = next((str(p.dtype).removeprefix("torch.") for p in model.module.parameters()), None)
    params: Params = {
        "model": spec.name if is_on_hub else Path(spec.name).name,
        "batch_size": model.batch_size,
        "sequence_length": model.sequence_length,
        "dtype": spec.dtype or next((name for name, full in DTYPES.items() if full == weights_dtype), weights_dtype),
    }
    return {name: value for name, value in params.items() if value is not None}


@contextlib.contextmanager
def reporting_failure(activity: str) -> Iterator[None]:
    """Turns an exception from a model's own code into one message."""
    try:
        yield
    except KbenchError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code in _SIGNAL_STATUSES:
            raise
        # torch's CPU allocator raises a plain RuntimeError.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            cure = "lower --batch-size or --sequence-length, or use a smaller --dtype"
            raise KbenchError(f"{activity} ran out of memory; {cure} ({describe(error)})") from error
        raise KbenchError(f"{activity} failed: {describe(error)}") from error


def _load_users_own(spec: ModelSpec) -> Model:
    function = load_callable(spec.name)
    parameters = inspect.signature(function).parameters
    sizes = {}
    for name, usual in (("batch_size", 1), ("sequence_length", DEFAULT_SEQUENCE_LENGTH)):
        if name in parameters:
            default = parameters[name].default
            sizes[name] = getattr(spec, name) or (usual if default is inspect.Parameter.empty else default)
        elif getattr(spec, name):
            raise BadInputError(f"--{name.replace('_', '-')}: {spec.name} has no parameter {name} to pass it to")
    made = function(**sizes)
    if not (isinstance(made, tuple | list) and len(made) == 2 and isinstance(made[0], torch.nn.Module)):
        raise BadInputError(f"{spec.name} must return (a torch.nn.Module, its example inputs)")
    module, inputs = made
    if isinstance(inputs, Mapping):
        module, inputs = ByKeyword(module, list(inputs)), list(inputs.values())
    arguments = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    first_dimension = next((len(tensor) for tensor in tensors_in(arguments) if tensor.dim() > 1), None)
    if not all(getattr(part, "batch_first", True) for part in module.modules()):
        first_dimension = None  # the first dimension may be the sequence
    return Model(module, lambda _: arguments, sizes.get("batch_size") or first_dimension, sizes.get("sequence_length"))
