"""Replaces a case's calls by replays of CUDA graphs."""

import dataclasses

import torch

from kbench.errors import BadInputError, KbenchError, describe
from kbench.results.result import Notice
from kbench.timing.case import Case
from kbench.timing.devices.device import Device
from kbench.timing.inputs import InputBackups
from kbench.timing.settings import Settings

_SAFE_FROM_CUDA = (12, 6)
_EAGER_CALLS = 3


def check_supports_graphs(device: Device, settings: Settings) -> None:
    if not device.has_graphs:
        raise BadInputError(f"{settings.option('cuda_graph')} needs a GPU, and this runs on the CPU")


def as_graph_replays(case: Case, backups: InputBackups | None, device: Device, settings: Settings) -> Case:
    """One graph for each argument tuple, so that inputs still rotate."""
    check_supports_graphs(device, settings)
    graphs, outputs = [], []
    stream = torch.cuda.Stream(device.torch_device)
    device.synchronize()
    try:
        with torch.cuda.device(device.torch_device):
            # Libraries set up workspaces for each stream on first use, which a capture forbids.
            with torch.cuda.stream(stream):
                for number in [*range(len(case.inputs)), *[0] * _EAGER_CALLS]:
                    if case.setup:
                        case.setup()
                    case.fn(*case.inputs[number])
                    if backups:
                        backups.restore(number)
            device.synchronize()
            pool = torch.cuda.graph_pool_handle()
            for arguments in case.inputs:
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(graphs[-1], pool=pool, stream=stream):
                    output = case.fn(*arguments)
                outputs.append(output if case.referee else None)  # each replay writes to it again
                del output
    except RuntimeError as error:
        raise KbenchError(
            f"{case.name} cannot be captured in a CUDA graph, which allows no sync and no read of a result "
            f"by the host: {describe(error)}"
        ) from error
    return dataclasses.replace(case, fn=_replay, inputs=list(zip(graphs, outputs, strict=True)))


def _replay(graph: torch.cuda.CUDAGraph, output: object) -> object:
    graph.replay()
    return output


def old_cuda_notice() -> Notice | None:
    version = torch.version.cuda
    if not version or tuple(map(int, version.split(".")[:2])) >= _SAFE_FROM_CUDA:
        return None
    return Notice("old_cuda", f"profiling graphs can hang or lose kernels on CUDA {version}; use 12.6 or later")
