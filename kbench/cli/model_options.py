"""The options that choose a model."""

from typing import Any

import click

from kbench.cli.values import POSITIVE, choice, options
from kbench.models.spec import DEFAULT_SEQUENCE_LENGTH, DTYPES, ModelSpec

model_options = options(
    click.option("--batch-size", type=POSITIVE, help="[default: 1]"),
    click.option(
        "--sequence-length", "--seq-len", type=POSITIVE, help=f"Tokens.  [default: {DEFAULT_SEQUENCE_LENGTH}]"
    ),
    click.option("--dtype", type=choice([*DTYPES, *DTYPES.values()]), metavar="|".join(DTYPES), help="[default: fp32]"),
    click.option("--compile/--no-compile", "use_compile", help="Run the model through torch.compile."),
)


def take_model_spec(given: dict[str, Any], name: str) -> ModelSpec:
    dtype = given.pop("dtype")
    short_dtype = next((short for short, full in DTYPES.items() if full == dtype), dtype)
    return ModelSpec(name, given.pop("batch_size"), given.pop("sequence_length"), short_dtype)
