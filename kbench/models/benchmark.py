"""The kernels of a model's forward pass."""

import dataclasses
from collections.abc import Sequence

import torch

from kbench.models.anatomy import Launch, dissect
from kbench.models.costs import Cost
from kbench.models.load import load_model, model_params, reporting_failure
from kbench.models.model import ByKeyword
from kbench.models.roofline import Roofs, labelled_kernels
from kbench.models.spec import ModelSpec
from kbench.results.result import Params, Result
from kbench.timing.case import Case
from kbench.timing.devices.choose import device_for
from kbench.timing.devices.device import Device
from kbench.timing.first_call import first_call
from kbench.timing.session import export_trace, run_cases
from kbench.timing.settings import Settings
from kbench.timing.state import preserved_state
from kbench.torch_private import tensors_in


def benchmark_model(spec: ModelSpec, settings: Settings, use_compile: bool = False) -> Result:
    device = device_for(settings)
    with preserved_state(settings.threads):
        model = load_model(spec, device.torch_device)
        module = model.module
        params = {**model_params(spec, model), **({"compile": True} if use_compile else {}), **settings.params()}
        with torch.no_grad(), reporting_failure(f"running {spec.name}"):
            inputs = [model.inputs(seed, device.torch_device) for seed in range(model.distinct_inputs)]
            case = Case(name="model", params=params, description=_describe(params), fn=module, inputs=inputs)
            start_up = {"load_ms": model.load_ms, "first_call_ms": first_call(case).time_ms}
            if use_compile:
                case = dataclasses.replace(case, fn=torch.compile(module))
            [measured] = run_cases([case], settings.on(device.torch_device))
            result = measured.result
            if result.error:
                return result
            if use_compile:
                start_up["compile_ms"] = result.metrics["first_call_ms"]
            result.metrics |= start_up
            if model.batch_size:
                result.metrics["samples_per_s"] = model.batch_size / result.metrics["wall_time_us"] * 1e6
            if settings.profile:
                named = module.inner if isinstance(module, ByKeyword) else module
                anatomy = dissect(
                    measured.runner.calling(case), None if use_compile else named, measured.sampler.ignored_threads
                )
                weight_bytes = _stored_bytes([*module.parameters(), *module.buffers()])
                held_bytes = weight_bytes + _stored_bytes(tensors_in(inputs[0]))
                result.metrics |= {
                    "weight_bytes": weight_bytes,
                    "peak_memory_bytes": held_bytes + anatomy.peak_allocated_bytes,
                }
                if result.kernel_time_us:
                    roofs = _roofs(device, anatomy.launches, settings, result)
                    result.kernels = labelled_kernels(measured.reading, anatomy.launches, roofs)
    export_trace([measured], settings)
    return result


def _roofs(device: Device, launches: Sequence[Launch], settings: Settings, result: Result) -> Roofs:
    """Measures the peaks, and notes them in `result`."""
    products = [launch.cost for launch in launches if launch.cost and launch.cost.flops]
    gflop_s = {dtype: device.peak_gflop_s(getattr(torch, dtype)) for dtype in {cost.dtype for cost in products}}
    out_of_cache_bytes = 2 * (device.cache_bytes or device.flush_bytes)
    # Weights are read once a call, so many small ones evict each other. Activations are read as soon as written.
    streams_weights = settings.cache == "cold" or sum(cost.bytes for cost in products) > out_of_cache_bytes

    def reads_memory(cost: Cost) -> bool:
        return cost.bytes > out_of_cache_bytes or (streams_weights and cost.flops > 0)

    roofs = Roofs(device.peak_bandwidth_gb_s(), gflop_s, reads_memory)
    result.metrics["peak_bandwidth_gb_s"] = roofs.bandwidth_gb_s
    if gflop_s:
        result.metrics["peak_gflop_s"] = max(gflop_s[cost.dtype][cost.is_convolution] for cost in products)
    return roofs


def _stored_bytes(tensors: Sequence[torch.Tensor]) -> int:
    """Tied weights and views count once."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _describe(params: Params) -> str:
    wording = {"model": "{}", "batch_size": "batch {:,}", "sequence_length": "length {:,}", "dtype": "{}"}
    wording |= {"compile": "compiled", "cuda_graph": "CUDA graph"}
    return ", ".join(text.format(params[name]) for name, text in wording.items() if name in params)
