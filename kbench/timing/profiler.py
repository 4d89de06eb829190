"""The one place that touches Kineto."""

import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

# torch.profiler.profile wraps this class, and imports Inductor on first use, which takes most of a second.
from torch.autograd.profiler import profile

from kbench.errors import KbenchError
from kbench.files import redirected
from kbench.timing.devices.device import Device
from kbench.torch_private import all_threads_config, is_profiler_running

_STDERR = 2
# The last comes on first use off the main thread, and concerns only profiling started from outside the process.
_CHATTER = (b"USDT:", b"STAGE:", b"ERROR: External init callback")
_gpu_profiler_attached = False


def gpu_profiler_attached() -> bool:
    """Whether kbench has attached CUPTI in this process. Launches stay slower from then on."""
    return _gpu_profiler_attached


def check_no_other_profiler(no_profile_option: str = "") -> None:
    if is_profiler_running():
        other_way = f", or pass {no_profile_option} for wall time only" if no_profile_option else ""
        raise KbenchError(
            f"another torch profiler is running, and Kineto allows one at a time: measure outside it{other_way}"
        )


def capture(device: Device, work: Callable[[], object], in_detail: bool = False, all_threads: bool = False) -> bytes:
    """Run `work` under Kineto, and return the Chrome trace; `in_detail`, with shapes and allocations."""
    global _gpu_profiler_attached
    check_no_other_profiler()
    _gpu_profiler_attached |= device.profiler_slows_later_calls
    profiler = profile(
        use_kineto=True,
        use_device=device.profiler_activity,
        record_shapes=in_detail,
        profile_memory=in_detail,
        experimental_config=all_threads_config() if all_threads else None,
    )
    device.synchronize()
    with _without_kineto_chatter():
        profiler.__enter__()
    try:
        work()
    finally:
        with _without_kineto_chatter():
            profiler.__exit__(None, None, None)
    with tempfile.TemporaryDirectory(prefix="kbench-") as folder:
        path = Path(folder, "capture.json")
        profiler.export_chrome_trace(str(path))
        if not path.exists():
            raise KbenchError(f"Kineto could not write its capture in {path.parent.parent}; free space or set TMPDIR")
        return path.read_bytes()


@contextlib.contextmanager
def _without_kineto_chatter() -> Iterator[None]:
    """Drop the line that Kineto logs at each start and stop. Its log level would hide its errors too."""
    with tempfile.TemporaryFile() as log:
        try:
            with redirected(_STDERR, to=log.fileno()):
                yield
        finally:
            log.seek(0)
            for line in log:
                # A CUDA build complains of a machine with no GPU, even when only the CPU is recorded.
                if not line.startswith(_CHATTER) and b"gpuGetDeviceCount failed" not in line:
                    sys.stderr.write(line.decode(errors="replace"))
