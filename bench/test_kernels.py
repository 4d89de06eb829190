"""A suite for pytest-benchmark: pytest bench --benchmark-autosave"""

import pytest
import torch

from kbench.embeddings import EmbeddingBags, synthetic
from kbench.embeddings.formats import ROW_BITS
from kbench.embeddings.workload import Workload
from kbench.models.choose import load_model
from kbench.models.spec import BUILT_IN, ModelSpec

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.benchmark(group="embeddings")
@pytest.mark.parametrize("row_type", ROW_BITS)
def test_embeddings(kernel_benchmark, row_type):
    workload = Workload(num_embeddings=(100_000,) * 4, dims=(128,) * 4, bag_sizes=(20,) * 4, row_types=(row_type,) * 4)
    bags = EmbeddingBags(synthetic.make_tables(workload, DEVICE), bounds_check="ignore")
    requests = [request.to(DEVICE) for request in synthetic.make_requests(workload)]
    output = kernel_benchmark(bags, inputs=requests, bytes=workload.fbgemm_bytes, threads=1)
    assert output.shape == (512, 4 * 128)


@pytest.mark.benchmark(group="models")
@pytest.mark.parametrize("name", BUILT_IN)
def test_models(kernel_benchmark, name):
    model = load_model(ModelSpec(name), DEVICE)
    with torch.no_grad():
        output = kernel_benchmark(model.module, *model.inputs(device=DEVICE), threads=1)
    assert output.isfinite().all()
