"""Which model to load, and at what size. Imports no torch."""

from dataclasses import dataclass

from kbench.errors import BadInputError

BUILT_IN = ("mlp", "dlrm", "resnet18", "transformer")
HUGGING_FACE_PREFIX = "hf:"
DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
DEFAULT_SEQUENCE_LENGTH = 128


@dataclass(frozen=True)
class ModelSpec:
    """None leaves a choice to the model. kbench's own models then use batch 1, 128 tokens and fp32."""

    name: str
    batch_size: int | None = None
    sequence_length: int | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.name not in BUILT_IN and ":" not in self.name:
            raise BadInputError(
                f"the model {self.name!r} is none of {', '.join(BUILT_IN)}, hf:ORG/MODEL, "
                "file.py:function or package.module:function"
            )
        if self.name in BUILT_IN and self.name != "transformer":
            self.refuse_sequence_length()

    def refuse_sequence_length(self) -> None:
        if self.sequence_length:
            raise BadInputError(f"--sequence-length: {self.name} takes no sequence")
