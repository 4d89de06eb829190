"""Files ROCm's copies to the host under the GPU that made them."""

from bisect import bisect_left
from operator import attrgetter

import msgspec

from kbench.trace.events import KERNEL, MEMCPY, Trace

_TO_HOST = ("Memcpy DtoH", "Memcpy HtoH")


def file_host_copies(trace: Trace) -> None:
    """With rocprofiler-sdk a copy has its destination's index: here that of a CPU, which reads as another GPU's.

    The trace does not name the source, so each takes the GPU of the kernel that was launched last before it.
    """
    if not (trace.api_calls and trace.api_calls[0].name.lstrip("_").startswith("hip")):
        return
    numbered = [event for event in trace.device_work if isinstance(event.correlation, int)]
    kernels = sorted((event for event in numbered if event.cat == KERNEL), key=attrgetter("correlation"))
    for copy in numbered if kernels else ():
        if copy.cat == MEMCPY and copy.name.startswith(_TO_HOST):
            kernel = kernels[max(0, bisect_left(kernels, copy.correlation, key=attrgetter("correlation")) - 1)]
            copy.pid, copy.args = kernel.pid, msgspec.structs.replace(copy.args, device=kernel.args.device)
