"""The options of FBGEMM's training benchmark, and kbench's beside them."""

from typing import Any

import click

from kbench.cli.embedding_options import MAX_BATCHES, REQUEST_FILE, common_options
from kbench.cli.output import note, output_options
from kbench.cli.values import CommaList, Decorator, Finite, Options, choice, flag_of, option_group, was_given
from kbench.embeddings.settings import EPS, LEARNING_RATE, Training
from kbench.embeddings.training.optimizer import DECAY_MODES, OPTIMIZERS, TRAINABLE_ROW_TYPES, Optimizer
from kbench.embeddings.workload import Workload
from kbench.errors import BadInputError, blaming
from kbench.units import counted

# Accepted by the parser, so that each can be refused by its name.
_NOT_COVERED = {
    "ssd": "tables on an SSD",
    "ssd_prefix": "tables on an SSD",
    "cache_precision": "a UVM cache",
    "cache_load_factor": "a UVM cache",
    "uvm_host_mapped": "host-mapped UVM buffers",
    "dense": "dense gradients with no optimizer",
}
_MOST_SIGMA = 1e6


class _Sigmas(CommaList):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[Any, ...]:
        return () if str(value).lower() == "none" else super().convert(value, param, ctx)


sigma_option = click.option(
    "--bag-size-sigma-list",
    type=_Sigmas(Finite(0, _MOST_SIGMA)),
    default="None",
    help="Standard deviation of the bags' sizes, one entry per table.",
)

_device_only_options = option_group(
    click.option("--indices-file", type=REQUEST_FILE, help="Replay a .pt of indices, with --offsets-file."),
    click.option("--offsets-file", type=REQUEST_FILE),
    click.option("--num-requests", type=click.IntRange(-1, MAX_BATCHES), default=-1, help="--batches; -1 leaves that."),
    *(click.option(flag, is_flag=True, hidden=True) for flag in ("--dense", "--ssd", "--uvm-host-mapped")),
    *(click.option(flag, hidden=True) for flag in ("--ssd-prefix", "--cache-load-factor")),
)


def training_options(with_device_only_flags: bool) -> Decorator:
    return option_group(
        common_options(TRAINABLE_ROW_TYPES, "fp32", ["fp32", "fp16", "bf16"], "fp32", bounds_check_mode=3),
        click.option("--indices-dtype", type=choice(["32", "64"]), default="64", help="Bits of indices and offsets."),
        click.option("--row-wise/--no-row-wise", default=True, help="Row-wise Adagrad, or element-wise."),
        click.option("--optimizer", type=choice(OPTIMIZERS), help="In place of --row-wise."),
        click.option("--learning-rate", type=Finite(0, 1), default=LEARNING_RATE),
        click.option("--eps", type=Finite(min=0), default=EPS),
        click.option("--weight-decay", type=Finite(0, 1), default=0.0),
        click.option("--decay-mode", type=choice(DECAY_MODES[1:]), default="l2", help="Of --weight-decay."),
        click.option("--stoc", is_flag=True, help="Round fp16 rows stochastically."),
        click.option(
            "--weighted-num-requires-grad",
            type=click.IntRange(min=0),
            help="Tables whose per-sample weights get a gradient.  [default: all]",
        ),
        click.option("--deterministic", is_flag=True, help="Run under torch.use_deterministic_algorithms."),
        click.option("--compare", is_flag=True, help="On a GPU, time the CPU too."),
        click.option("--cache-precision", hidden=True),
        *([_device_only_options] if with_device_only_flags else []),
        output_options,
    )


def in_common_terms(options: Options) -> Options:
    """The options under the names that the inference commands give them. Refuses those that cannot be honoured."""
    for name in filter(was_given, _NOT_COVERED):
        raise BadInputError(f"{flag_of(name)} is for {_NOT_COVERED[name]}, which kbench does not cover")
    if options["cuda_graph"]:
        raise BadInputError("--cuda-graph cannot replay a backward pass apart from its forward pass")
    batches = options["batches"]
    if (requests := options.get("num_requests", -1)) != -1:
        if not requests or batches not in (None, requests):
            raise BadInputError("--num-requests is another name for --batches; give one of them, of at least 1")
        batches = requests
    trace_url = options["trace_url"] and options["trace_url"].replace("{phase}", "fwd_bwd")
    return {**options, "batches": batches, "index_dtype": f"int{options['indices_dtype']}", "trace_url": trace_url}


def parse_training(options: Options, workload: Workload) -> Training:
    by_switch = "rowwise_adagrad" if options["row_wise"] else "adagrad"
    name = options["optimizer"] or by_switch
    if was_given("row_wise") and name != by_switch:
        raise BadInputError(f"--optimizer {name} cannot go with --{'' if options['row_wise'] else 'no-'}row-wise")
    weight_decay = options["weight_decay"]
    if was_given("decay_mode") and not weight_decay:
        note("--decay-mode has no effect without --weight-decay")
    is_stochastic = options["stoc"] and "fp16" in workload.row_types
    if options["stoc"] and not is_stochastic:
        note("--stoc has no effect on fp32 rows")
    with blaming("--eps"):
        decay_mode = options["decay_mode"] if weight_decay else "none"
        optimizer = Optimizer(name, options["learning_rate"], options["eps"], weight_decay, decay_mode, is_stochastic)
    tables = options["weighted_num_requires_grad"]
    if tables is not None and not workload.weighted:
        raise BadInputError("--weighted-num-requires-grad needs --weighted")
    if tables is not None and tables > len(workload.dims):
        raise BadInputError(
            f"--weighted-num-requires-grad {tables} is more than the {counted(len(workload.dims), 'table')}"
        )
    return Training(optimizer, tables, options["deterministic"])
