"""`kbench embeddings`: FBGEMM's three inference benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

from kbench.cli.embedding_options import NO_EFFECT, list_options, shared_options, uniform_options
from kbench.cli.embedding_workloads import listed_workload, replayed_workload, uniform_workload
from kbench.cli.output import Output, note, prints_to_stderr
from kbench.cli.timing_options import parse_timing, trace_lines
from kbench.cli.values import Options, flag_of, was_given
from kbench.embeddings.settings import EmbeddingSettings
from kbench.errors import BadInputError
from kbench.report.kernels import kernel_table
from kbench.report.results import render, row_labels
from kbench.results.environment import usable_cpu_count
from kbench.results.result import Result
from kbench.tables import plain
from kbench.timing.settings import Settings

_FBGEMM_ITERS = 100


@dataclass(frozen=True)
class _Invocation:
    job: EmbeddingSettings
    copy_counts: Sequence[int]  # empty for one plain run
    lists_kernels: bool
    output: Output


@click.group()
def command() -> None:
    """Time table-batched embedding kernels, with the flags of FBGEMM's inference benchmark."""


@command.command()
@list_options
@shared_options()
def nbit_device_with_spec(**options: Any) -> None:
    """Tables given one by one, in comma lists. A list with one entry applies to every table."""
    _run(_parse(options, no_effect=(*NO_EFFECT, "mixed")))


@command.command()
@uniform_options
@shared_options()
def nbit_device(**options: Any) -> None:
    """Many tables of one shape, or requests replayed from a file."""
    _run(_parse(options))


@command.command()
@uniform_options
@shared_options(bounds_check_mode=1)  # FBGEMM's nbit-cpu leaves its module at this default
def nbit_cpu(**options: Any) -> None:
    """nbit-device, on the CPU even where there is a GPU."""
    _run(_parse({**options, "use_cpu": True}))


def _run(invocation: _Invocation) -> None:
    from kbench.embeddings.copies import run_copies
    from kbench.embeddings.family import EmbeddingFamily
    from kbench.families.run import run_family

    with prints_to_stderr():
        if invocation.copy_counts:
            results = [result for copies in invocation.copy_counts for result in run_copies(invocation.job, copies)]
        else:
            results = run_family(EmbeddingFamily(invocation.job))
    markdown = invocation.output.markdown
    kernel_tables = _kernel_tables(results, markdown) if invocation.lists_kernels else []
    sections = [render(results, markdown), *kernel_tables, *trace_lines(invocation.job.timing.trace, results)]
    invocation.output.publish(results, sections)


def _kernel_tables(results: Sequence[Result], markdown: bool) -> list[str]:
    return [
        f"kernels of {plain(label, markdown)}\n\n{kernel_table(result, markdown=markdown)}"
        for label, result in zip(row_labels(results)[1], results, strict=True)
        if result.kernels
    ]


def _parse(options: Options, no_effect: Sequence[str] = NO_EFFECT) -> _Invocation:
    name = click.get_current_context().command.name or ""
    other_files = [options[option] for option in ("trace_url", "requests_data_file") if options.get(option)]
    output, timing = Output.parse(options, other_files), _parse_timing(options, name)
    copy_counts = _parse_copy_counts(options, timing)
    requests = None
    if options.get("requests_data_file"):
        workload, requests = replayed_workload(options)
    else:
        workload = listed_workload(options) if "bag_size_list" in options else uniform_workload(options)
    for option in filter(was_given, no_effect):
        note(f"{flag_of(option)} has no effect, here or in FBGEMM")
    job = EmbeddingSettings(
        name=name,
        workload=workload,
        timing=timing,
        backends=options["backend"] or (),
        more_backends=["torch"] if options["run_reference"] else [],
        requests=requests,
        start_script=options["start_script"],
        end_script=options["end_script"],
    )
    return _Invocation(job, copy_counts, options["print_kernel_summary"], output)


def _parse_timing(options: Options, name: str) -> Settings:
    device, iters = options["device"], options["iters"]
    if options["use_cpu"]:
        if device not in (None, "cpu"):
            raise BadInputError(f"--device {device} cannot go with --use-cpu or nbit-cpu")
        device = "cpu"
    if options["runs_of_iters"]:
        iters = (iters or _FBGEMM_ITERS) * options["runs_of_iters"]
    return parse_timing({**options, "device": device, "iters": iters}, name)


def _parse_copy_counts(options: Options, timing: Settings) -> Sequence[int]:
    copies = options["copies"]
    if copies == 1:
        if options["sweep"]:
            note("--sweep has no effect with one copy; raise --copies")
        return ()
    if timing.trace or timing.cache == "cold":
        raise BadInputError(f"--copies cannot go with {'--export-trace' if timing.trace else '--cache cold'}")
    if copies * (timing.threads or 1) > usable_cpu_count():
        raise BadInputError(
            f"--copies {copies} with --threads {timing.threads} needs more than the "
            f"{usable_cpu_count()} CPUs here; copies that take turns would not load memory together"
        )
    return range(1 if options["sweep"] else copies, copies + 1)
