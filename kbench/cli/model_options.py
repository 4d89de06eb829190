"""The options that choose a model."""

import click

from kbench.cli.values import POSITIVE, Options, choice, option_group
from kbench.models.spec import DEFAULT_SEQUENCE_LENGTH, DTYPES, ModelSpec

model_options = option_group(
    click.option("--batch-size", type=POSITIVE, help="[default: 1]"),
    click.option(
        "--sequence-length", "--seq-len", type=POSITIVE, help=f"Tokens.  [default: {DEFAULT_SEQUENCE_LENGTH}]"
    ),
    click.option("--dtype", type=choice([*DTYPES, *DTYPES.values()]), metavar="|".join(DTYPES), help="[default: fp32]"),
    click.option("--compile/--no-compile", "use_compile", help="Run the model through torch.compile."),
)


def parse_model_spec(options: Options) -> ModelSpec:
    short_dtype = next((short for short, full in DTYPES.items() if full == options["dtype"]), options["dtype"])
    return ModelSpec(options["name"], options["batch_size"], options["sequence_length"], short_dtype)
