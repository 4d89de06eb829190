"""FBGEMM and torch's operators, against the reference and against kbench's kernel."""

import pytest
import torch

from kbench import BadInputError
from kbench.embeddings import EmbeddingBags, Lookup, Tables, TableSpec
from kbench.embeddings.backends.per_table import PerTableOperators
from kbench.embeddings.reference import find_error
from tests.embeddings.cases import random_case, random_request


@pytest.fixture
def fbgemm():
    from kbench.embeddings import fbgemm

    return fbgemm


def known_fault_of_fbgemm(case):
    is_pruned = any(remapping is not None for remapping in case.tables.remappings)
    if is_pruned and any(spec.row_type == "fp8" for spec in case.tables.specs):
        return "with fp8 rows, FBGEMM zeroes a bag that holds a pruned index"
    return None


@pytest.mark.fbgemm
@pytest.mark.parametrize("seed", range(36))
def test_copy_of_an_fbgemm_module_gives_its_output(fbgemm, seed):
    case = random_case(seed)
    if fault := known_fault_of_fbgemm(case):
        pytest.skip(fault)
    module = fbgemm.build_module(case.tables, case.lookup, index_dtype=case.request.indices.dtype)
    bags = EmbeddingBags.from_fbgemm(module)
    assert bags.lookup == case.lookup
    assert find_error(case.tables, case.lookup, case.request, module(*case.request)) is None
    torch.testing.assert_close(bags(*case.request), module(*case.request), atol=1e-3, rtol=1e-2)


@pytest.mark.fbgemm
def test_copy_follows_padded_rows_and_shared_tables(fbgemm):
    spec = "", 20, 8, fbgemm.SparseType.INT4, fbgemm.EmbeddingLocation.HOST
    module = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen([spec] * 2, [0, 1, 0], device="cpu", row_alignment=16)
    with pytest.raises(BadInputError, match="no weights yet"):
        EmbeddingBags.from_fbgemm(module)
    module.fill_random_weights()
    for _, scale_and_bias in module.split_embedding_weights():
        scale_and_bias.view(torch.float16).uniform_()
    request = torch.tensor([19, 1, 2, 3], dtype=torch.int32), torch.tensor([0, 1, 3, 4], dtype=torch.int32)
    torch.testing.assert_close(EmbeddingBags.from_fbgemm(module)(*request), module(*request))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(60))
def test_torch_backend(seed, device):
    case = random_case(seed, device)
    backend = PerTableOperators(case.tables, case.lookup)
    assert find_error(case.tables, case.lookup, case.request, backend(*backend.prepare(*case.request))) is None


def test_reference_reads_a_row_worked_out_by_hand():
    tables = Tables([TableSpec(1, 4, "int4")])
    header = torch.tensor([0.5, -1], dtype=torch.float16).view(torch.uint8)
    tables.rows(0)[0] = torch.cat([header, torch.tensor([0x21, 0xF0], dtype=torch.uint8)])
    request = random_request(tables, 1, torch.Generator())._replace(
        indices=torch.tensor([0, 0]), offsets=torch.tensor([0, 2])
    )
    assert find_error(tables, Lookup(), request, torch.tensor([[-1, 0, -2, 13]]).half()) is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda output: output * 1.01,
        lambda output: output.flip(1),
        lambda output: output.index_fill(0, torch.tensor([len(output) - 1]), float("nan")),
        lambda output: output[:-1],
        lambda output: output.float(),
        lambda output: None,
    ],
)
def test_reference_notices_a_wrong_output(spoil):
    bags = EmbeddingBags([TableSpec(50, 128)])
    request = random_request(bags.tables, 5000, torch.Generator().manual_seed(0))
    assert find_error(bags.tables, bags.lookup, request, spoil(bags(*request))) is not None
