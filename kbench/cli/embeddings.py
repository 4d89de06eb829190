"""`kbench embeddings`: FBGEMM's three inference benchmarks."""

from collections.abc import Sequence
from typing import Any

import click

from kbench.cli.embedding_options import NO_EFFECT, list_options, shared_options, uniform_options
from kbench.cli.embedding_workloads import listed_workload, replayed_workload, uniform_workload
from kbench.cli.output import Output, note
from kbench.cli.timing_options import take_settings, trace_lines
from kbench.cli.values import flag_of, was_given
from kbench.errors import BadInputError
from kbench.report.kernels import kernel_table
from kbench.report.results import row_labels
from kbench.results.environment import usable_cpu_count
from kbench.results.result import Result
from kbench.tables import plain
from kbench.timing.settings import Settings

_FBGEMM_ITERS = 100


@click.group()
def command() -> None:
    """Time table-batched embedding kernels, with the flags of FBGEMM's inference benchmark."""


@command.command()
@list_options
@shared_options()
def nbit_device_with_spec(**given: Any) -> None:
    """Tables given one by one, in comma lists. A list of one entry holds for every table."""
    _run(given, no_effect=(*NO_EFFECT, "mixed"))


@command.command()
@uniform_options
@shared_options()
def nbit_device(**given: Any) -> None:
    """Many tables of one shape, or requests replayed from a file."""
    _run(given)


@command.command()
@uniform_options
@shared_options(bounds_check_mode=1)  # FBGEMM's nbit-cpu leaves its module at this default
def nbit_cpu(**given: Any) -> None:
    """nbit-device, on the CPU even where there is a GPU."""
    _run({**given, "use_cpu": True})


def _run(given: dict[str, Any], no_effect: Sequence[str] = NO_EFFECT) -> None:
    name = click.get_current_context().command.name or ""
    output, settings = Output.take_from(given), _take_settings(given, name)
    requests = None
    if given.get("requests_data_file"):
        workload, requests = replayed_workload(given)
    else:
        workload = listed_workload(given) if "bag_size_list" in given else uniform_workload(given)
    for option in filter(was_given, no_effect):
        note(f"{flag_of(option)} has no effect, here or in FBGEMM")

    def measure() -> list[Result]:
        from kbench.embeddings.benchmark import Benchmark, run_benchmark

        benchmark = Benchmark(
            name=name,
            workload=workload,
            settings=settings,
            backends=given["backend"] or (),
            more_backends=["torch"] if given["run_reference"] else [],
            requests=requests,
            start_script=given["start_script"],
            end_script=given["end_script"],
        )
        if given["copies"] == 1:
            return run_benchmark(benchmark)
        from kbench.embeddings.copies import run_copies

        counts = range(1 if given["sweep"] else given["copies"], given["copies"] + 1)
        return [result for copies in counts for result in run_copies(benchmark, copies)]

    def details(results: Sequence[Result]) -> list[str]:
        summaries = [
            f"kernels of {plain(label, output.markdown)}\n\n{kernel_table(result, markdown=output.markdown)}"
            for label, result in zip(row_labels(results)[1], results, strict=True)
            if given["print_kernel_summary"] and result.kernels
        ]
        return summaries + trace_lines(settings.trace, results)

    output.deliver(measure, details)


def _take_settings(given: dict[str, Any], name: str) -> Settings:
    if given["use_cpu"]:
        if given["device"] not in (None, "cpu"):
            raise BadInputError(f"--device {given['device']} cannot go with --use-cpu or nbit-cpu")
        given["device"] = "cpu"
    if given["runs_of_iters"]:
        given["iters"] = (given["iters"] or _FBGEMM_ITERS) * given["runs_of_iters"]
    settings = take_settings(given, name)
    if given["copies"] == 1:
        if given["sweep"]:
            note("--sweep has no effect with one copy; raise --copies")
    elif settings.trace or settings.cache == "cold":
        raise BadInputError(f"--copies cannot go with {'--export-trace' if settings.trace else '--cache cold'}")
    elif given["copies"] * (settings.threads or 1) > usable_cpu_count():
        raise BadInputError(
            f"--copies {given['copies']} with --threads {settings.threads} needs more than the "
            f"{usable_cpu_count()} CPUs here; copies that take turns would not load memory together"
        )
    return settings
