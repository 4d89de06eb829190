import pytest


@pytest.fixture
def results(results):
    """Of a quick `kbench model` on the CPU."""
    return lambda line, *more, **options: results(
        f"model --device cpu --warmup-ms 1 --iters 2 {line}", *more, **options
    )


@pytest.fixture
def set_peaks(monkeypatch):
    """Spares a test the time that measuring them takes."""
    from kbench.timing.devices.cpu import Cpu

    def set_to(**gflop_s):
        monkeypatch.setattr(Cpu, "peak_bandwidth_gb_s", lambda _: 1e5)
        monkeypatch.setattr(Cpu, "peak_gflop_s", lambda _, dtype: (gflop_s.get(str(dtype)[6:], 1e4),) * 2)

    set_to()
    return set_to
