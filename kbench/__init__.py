"""Kernel-level microbenchmarks for PyTorch."""

import sys
from typing import TYPE_CHECKING

# pip refuses anything before 3.14, but a checkout runs with no install. `make gpu-check` relies on that under 3.12.
if sys.version_info < (3, 12):  # noqa: UP036
    sys.exit(f"kbench needs Python 3.14 or later, and this is {sys.version.split()[0]}")

from kbench.errors import BadInputError, KbenchError
from kbench.imports import lazy_attributes

if TYPE_CHECKING:
    from kbench import embeddings
    from kbench.families.family import Declined
    from kbench.families.functions import measure, measure_all
    from kbench.families.problem import Problem
    from kbench.ops.benchmark import benchmark
    from kbench.report.printable import PrintableResult as Result
    from kbench.report.printable import read_results
    from kbench.results.files import write_results

__version__ = "0.1.0"
__all__ = [
    "BadInputError",
    "Declined",
    "KbenchError",
    "Problem",
    "Result",
    "benchmark",
    "embeddings",
    "measure",
    "measure_all",
    "read_results",
    "write_results",
]

__getattr__ = lazy_attributes(
    __name__,
    Declined="families.family",
    Problem="families.problem",
    Result="report.printable:PrintableResult",
    benchmark="ops.benchmark",
    embeddings="embeddings",
    measure="families.functions",
    measure_all="families.functions",
    read_results="report.printable",
    write_results="results.files",
)
