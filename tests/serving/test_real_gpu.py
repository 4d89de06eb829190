import json
import time

import pytest
import torch

from kbench.models.model import Model
from kbench.models.spec import ModelSpec
from kbench.serving import benchmark
from kbench.serving.settings import PipelineSettings
from kbench.timing.devices.choose import open_device
from tests.serving.models import Calling

pytestmark = pytest.mark.gpu
SPIN_US = 5000


@pytest.fixture
def model(monkeypatch):
    """64 MB in and out, round a kernel of known duration."""
    spin = open_device("cuda").spin_kernel()
    module = Calling(lambda tensor: spin(SPIN_US) or tensor + 1)
    model = Model(module, lambda generator: (torch.rand(16, 1 << 20, generator=generator),), 16)
    monkeypatch.setattr(benchmark, "load_model", lambda *_: model)
    return model


def run(**settings):
    return benchmark.benchmark_pipeline(ModelSpec("mlp"), PipelineSettings(device="cuda", **settings))


def test_copies_overlap_compute_and_beat_the_stages_in_series(model, tmp_path):
    source = model.inputs()[0].pin_memory()
    target = torch.empty_like(source).pin_memory()
    for count in (5, 50):
        start_s = time.perf_counter()
        for _ in range(count):
            target.copy_(model.module(source.to("cuda", non_blocking=True)), non_blocking=True)
            torch.cuda.synchronize()
        in_series_per_s = count / (time.perf_counter() - start_s)
    result = run(num_workers=1, num_iters=300, trace=tmp_path / "trace.json")
    assert result.metrics["requests_per_s"] > 1.05 * in_series_per_s
    assert result.metrics["copy_overlap_pct"] > 50
    assert result.method["outputs_checked"]
    assert torch.version.hip or result.metrics["gpu_utilisation_pct"] > 50
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    copies = {event["name"] for event in events if event.get("cat") == "gpu_memcpy"}
    assert copies
    assert not any("Pageable" in name for name in copies)


def test_stage_timers_read_device_time(model):
    metrics = run(num_workers=1, concurrency=1).metrics
    assert metrics["compute_ms"] == pytest.approx(SPIN_US / 1e3, rel=0.15)
    assert min(metrics["host_to_device_ms"], metrics["device_to_host_ms"]) > 0.1


def test_compile_with_several_workers(cli):
    output = cli("pipeline resnet18 --device cuda --batch-size 32 --compile --num-workers 4 --json -").out
    assert json.loads(output)["results"][0]["method"]["outputs_checked"]
