"""Results as the Python API hands them out: they print as a table, and can save themselves."""

import msgspec

from kbench.files import PathLike
from kbench.report.results import render_with_warnings
from kbench.results import files
from kbench.results.result import Result


class PrintableResult(Result, kw_only=True):
    """Users know it as `kbench.Result`."""

    @classmethod
    def of(cls, result: Result) -> "PrintableResult":
        return cls(**msgspec.structs.asdict(result))

    def save(self, path: PathLike) -> None:
        files.write_results(path, [self])

    def __repr__(self) -> str:
        return render_with_warnings([self])


class Results(dict[str, PrintableResult]):
    """Results that were measured together, by name. Prints them side by side."""

    def save(self, path: PathLike) -> None:
        files.write_results(path, list(self.values()))

    def __repr__(self) -> str:
        return render_with_warnings(list(self.values()))


def read_results(path: PathLike) -> list[PrintableResult]:
    return [PrintableResult.of(result) for result in files.read_results(path)]
