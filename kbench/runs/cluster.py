"""Slots on a Ray cluster."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kbench.errors import KbenchError, describe
from kbench.results.files import decode_results, encode_results
from kbench.results.result import Result
from kbench.runs.slots import SlotLostError, Stage, failure, gpu_then_cpu, run_here
from kbench.runs.sweep_file import Point

_POLL_S = 0.2
_WORKER_ATTEMPTS = 2
_LOCAL_OBJECT_STORE_BYTES = 100_000_000


@contextlib.contextmanager
def ray_stages(address: str) -> Iterator[list[Stage]]:
    ray = _connect(address)
    try:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        # Several Ray nodes can share a machine, and its CPUs and GPUs with it.
        by_size = sorted(nodes, key=lambda node: node["Resources"].get("GPU", 0))
        machines = list({node["NodeManagerAddress"]: node for node in by_size}.values())
        if not machines:
            raise KbenchError("the cluster has no node with CPUs; start its workers first")
        slot = functools.partial(functools.partial, _run_on_node, ray)
        cpu_slots = [slot(node, {"num_cpus": node["Resources"]["CPU"]}) for node in machines]
        gpu_slots = [
            slot(node, {"num_gpus": 1, "num_cpus": 0})
            for node in machines
            for _ in range(int(node["Resources"].get("GPU", 0)))
        ]
        yield gpu_then_cpu(gpu_slots, cpu_slots) if gpu_slots else [Stage(cpu_slots)]
    finally:
        ray.shutdown()


def _connect(address: str) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        if address == "local":
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps Ray to loopback
            options |= {"include_dashboard": False, "object_store_memory": _LOCAL_OBJECT_STORE_BYTES}
            from unittest import mock  # slow to import

            # Even with no dashboard and no usage statistics, that process asks cloud metadata addresses where it is.
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        import ray

        try:
            ray.init(address, **options)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise KbenchError(f"cannot reach Ray at {address}: {describe(error)}") from error
    return ray


def _run_on_node(
    ray: Any,
    node: dict[str, Any],
    resources: dict[str, float],
    point: Point,
    timeout_s: float,
    cancelled: threading.Event,
) -> list[Result]:
    pinned = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    task = ray.remote(_run_case).options(**resources, scheduling_strategy=pinned, max_retries=0)
    for _ in range(_WORKER_ATTEMPTS):
        reference = task.remote(point, timeout_s, Path.cwd(), "num_gpus" in resources)
        while not ray.wait([reference], timeout=_POLL_S)[0]:
            if cancelled.is_set():
                ray.cancel(reference, force=True)
                raise KeyboardInterrupt
        try:
            return decode_results(ray.get(reference), "a worker's reply")
        except ray.exceptions.RayTaskError as error:
            raise KbenchError(
                f"a node cannot run kbench; install the same version there ({describe(error.cause)})"
            ) from error
        except ray.exceptions.RayError as error:
            if not any(other["Alive"] and other["NodeID"] == node["NodeID"] for other in ray.nodes()):
                raise SlotLostError from error
            cause = f"its Ray worker died {_WORKER_ATTEMPTS} times ({type(error).__name__})"
    return failure(point, cause)


def _run_case(point: Point, timeout_s: float, folder: Path, has_gpu: bool) -> bytes:
    """Runs in a Ray worker. The case's own process notes this node's environment."""
    return encode_results(run_here(point, timeout_s, None, has_gpu, folder=folder if folder.is_dir() else None))
