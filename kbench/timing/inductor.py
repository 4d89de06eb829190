"""Makes the CPU kernels that torch.compile generates visible to Kineto."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbench.trace.attribute import Call, RangeIndex
from kbench.trace.events import Trace

_COMPILED_RANGES = ("## Call CompiledFxGraph", "CompiledFunction")


@contextlib.contextmanager
def visible_kernels() -> Iterator[None]:
    """Whatever Inductor compiles meanwhile records its kernels."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import is slow
        yield
        return
    from torch._inductor import config

    with config.patch({"cpp.enable_kernel_profile": True}):
        yield


def may_hide_kernels(trace: Trace, calls: Sequence[Call]) -> bool:
    """Whether `calls` ran a compiled graph that shows no generated kernel, and such graphs exist."""
    if "torch._inductor.codecache" not in sys.modules:
        return False
    call = calls[0]
    index = RangeIndex([call.range])
    graphs = [e for e in trace.host_ranges if e.name.startswith(_COMPILED_RANGES) and index.number_of(e) is not None]
    generated_ns = [event.start_ns for event in call.work if "::" not in event.name]
    shows_all = all(any(graph.start_ns <= ns < graph.end_ns for ns in generated_ns) for graph in graphs)
    return not shows_all and _some_kernel_records_nothing()


def _some_kernel_records_nothing() -> bool:
    from torch._inductor.codecache import PyCodeCache

    sources = (Path(module.__file__ or "").read_text() for module in PyCodeCache.modules)
    return any(
        "cpp_pybinding" in source and "recordfunction" not in source.replace("_", "").lower() for source in sources
    )
