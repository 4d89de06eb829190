"""Makes the CPU kernels that torch.compile generates visible to Kineto."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from kbench.trace.attribute import Call, RangeIndex
from kbench.trace.events import Trace

_GRAPH_RANGE_PREFIX = "## Call CompiledFxGraph"


@contextlib.contextmanager
def visible_kernels() -> Iterator[None]:
    """Whatever Inductor compiles meanwhile records its kernels."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled, and the import is slow
        yield
        return
    from torch._inductor import config

    with config.patch({"cpp.enable_kernel_profile": True}):
        yield


def graphs_run(trace: Trace, calls: Sequence[Call]) -> set[str]:
    """The cache keys of the compiled graphs that ran in `calls`."""
    index = RangeIndex([call.range for call in calls])
    return {
        event.name.split()[-2]
        for event in trace.host_ranges
        if event.name.startswith(_GRAPH_RANGE_PREFIX) and index.number_of(event) is not None
    }
