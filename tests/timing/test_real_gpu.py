import ctypes

import pytest
import torch

import kbench

pytestmark = pytest.mark.gpu


@pytest.fixture
def vector():
    return torch.rand(1 << 16, device="cuda")


def test_launch_and_sync_are_stripped(vector):
    result = kbench.measure(lambda: vector + 1, iters=50)
    assert 0 < result.kernel_time_us < result.wall_time_us
    assert [kernel.count for kernel in result.kernels] == [50]


@pytest.mark.parametrize("options", [{"cache": "cold"}, {"cuda_graph": True}, {"cuda_graph": True, "cache": "cold"}])
def test_flush_and_setup_fall_away(vector, options):
    result = kbench.measure(lambda: (vector + 1).sin(), setup=vector.uniform_, iters=20, **options)
    assert sum(kernel.count for kernel in result.kernels) == 40


def test_copies_and_backward_kernels_count(vector):
    leaf = vector.clone().requires_grad_()
    result = kbench.measure(lambda: torch.autograd.grad(leaf.sin().sum(), leaf)[0].cpu(), iters=10)
    names = " ".join(kernel.name for kernel in result.kernels)
    assert "cos" in names
    assert "Memcpy" in names


@pytest.mark.skipif(bool(torch.version.hip), reason="it calls NVIDIA's driver")
def test_work_that_goes_straight_to_the_driver_is_timed(vector):
    memset = ctypes.CDLL("libcuda.so.1").cuMemsetD32Async
    memset.argtypes = ctypes.c_uint64, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p
    result = kbench.measure(lambda: memset(vector.data_ptr(), 0, len(vector), None), device="cuda", iters=20)
    assert sum(kernel.count for kernel in result.kernels) == 20


@pytest.mark.skipif(bool(torch.version.hip), reason="ROCm has no NVML")
def test_clocks_are_recorded(vector):
    method = kbench.measure(vector.sin, iters=20).method
    assert 0 < method.lowest_clock_mhz <= method.clock_mhz


def test_cpu_code_is_still_measured_on_the_cpu(vector):
    matrix = torch.ones(128, 128)
    assert kbench.measure(lambda: matrix @ matrix, iters=20).environment.device_type == "cpu"


def test_a_hundred_measurements_in_one_process_all_give_a_time(vector):
    assert all(kbench.measure(vector.sin, warmup_ms=1, iters=10).kernel_time_us for _ in range(100))


def test_random_state_of_the_gpu_is_restored(vector):
    before = torch.cuda.get_rng_state()
    kbench.measure(vector.uniform_, iters=5)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("flags", ["--export-trace", "--cuda-graph", "--weighted --pruning-ratio 0.5 --cache cold"])
def test_embedding_command(cli, flags):
    assert "kernel time" in cli(f"embeddings nbit-device-with-spec --backend kbench,torch --iters 20 {flags}").out
