"""Text and image models with real weights, through transformers. Code from the hub never runs."""

import sys
from typing import Any

import torch

from kbench.errors import BadInputError
from kbench.imports import require_extra
from kbench.models.model import ByKeyword, Inputs, Model
from kbench.models.spec import DEFAULT_SEQUENCE_LENGTH, DTYPES, HUGGING_FACE_PREFIX, ModelSpec

_DEFAULT_IMAGE_SIDE = 224


def load_pretrained(name: str, dtype: str | None = None) -> Any:
    """The hub's model, or a folder's, as the class that it was saved from."""
    require_extra("models", "transformers")
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    is_model_class = isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel)
    model_class: Any = saved_as if is_model_class else transformers.AutoModel
    return model_class.from_pretrained(name, dtype=DTYPES[dtype or "fp32"], trust_remote_code=False)


def load_hugging_face(spec: ModelSpec) -> Model:
    module = load_pretrained(spec.name.removeprefix(HUGGING_FACE_PREFIX), spec.dtype)
    config, batch = module.config, spec.batch_size or 1
    if module.main_input_name == "pixel_values":
        spec.refuse_sequence_length()
        side = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIDE
        shape = batch, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
        return Model(ByKeyword(module, ["pixel_values"]), lambda g: (torch.randn(shape, generator=g),), batch)
    if module.main_input_name != "input_ids":
        raise BadInputError(
            f"{spec.name} takes {module.main_input_name}, and kbench makes only text and image inputs; "
            "give it as file.py:function"
        )
    text_config = config.get_text_config()
    longest = getattr(text_config, "max_position_embeddings", None) or sys.maxsize
    length = spec.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, longest)
    if length > longest:
        raise BadInputError(f"--sequence-length: {spec.name} takes at most {longest:,} tokens")
    text_config.use_cache = False
    names = ["input_ids", "decoder_input_ids"] if config.is_encoder_decoder else ["input_ids"]

    def draw_inputs(generator: torch.Generator) -> Inputs:
        return tuple(torch.randint(text_config.vocab_size, (batch, length), generator=generator) for _ in names)

    return Model(ByKeyword(module, names), draw_inputs, batch, length)
