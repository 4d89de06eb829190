"""Models that need no download. Their weights are random."""

import itertools

import torch
from torch import nn

from kbench.embeddings.bags import EmbeddingBags
from kbench.embeddings.spec import TableSpec
from kbench.models import resnet
from kbench.models.model import Inputs, Model
from kbench.models.spec import DEFAULT_SEQUENCE_LENGTH, ModelSpec

_MLP_WIDTH = 1024
_DENSE_FEATURES, _TABLES, _ROWS, _EMBEDDING_DIM, _BAG_SIZE, _DLRM_BATCHES = 13, 26, 100_000, 64, 20, 32
_VOCABULARY, _WIDTH, _HEADS, _LAYERS = 8192, 256, 4, 4


def load_built_in(spec: ModelSpec) -> Model:
    batch = spec.batch_size or 1
    if spec.name == "mlp":
        return Model(_perceptron(*[_MLP_WIDTH] * 5), lambda g: (torch.randn(batch, _MLP_WIDTH, generator=g),), batch)
    if spec.name == "resnet18":
        return Model(resnet.resnet18(), lambda g: (torch.randn(batch, *resnet.IMAGE_SHAPE, generator=g),), batch)
    if spec.name == "dlrm":
        return Model(
            _Dlrm(spec.dtype or "fp32"), lambda g: _dlrm_inputs(batch, g), batch, distinct_inputs=_DLRM_BATCHES
        )
    length = spec.sequence_length or DEFAULT_SEQUENCE_LENGTH
    return Model(
        _Transformer(length), lambda g: (torch.randint(_VOCABULARY, (batch, length), generator=g),), batch, length
    )


def _perceptron(*widths: int) -> nn.Sequential:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class _Dlrm(nn.Module):
    """Dense features and pooled int4 embeddings, their pairwise dot products, and a click probability."""

    pairs: torch.Tensor

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self.bottom = _perceptron(_DENSE_FEATURES, 512, 256, _EMBEDDING_DIM)
        tables = [TableSpec(_ROWS, _EMBEDDING_DIM, "int4")] * _TABLES
        self.embeddings = EmbeddingBags(tables, pooling="mean", output_dtype=dtype, bounds_check="ignore")
        rows, columns = torch.tril_indices(_TABLES + 1, _TABLES + 1, offset=-1)
        self.register_buffer("pairs", rows * (_TABLES + 1) + columns)
        self.top = _perceptron(_EMBEDDING_DIM + len(rows), 512, 256, 1)

    def forward(self, dense: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        dense = self.bottom(dense)
        features = torch.cat([dense, self.embeddings(indices, offsets)], dim=1).unflatten(1, (-1, _EMBEDDING_DIM))
        products = torch.bmm(features, features.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], dim=1)).sigmoid()


def _dlrm_inputs(batch: int, generator: torch.Generator) -> Inputs:
    return (
        torch.randn(batch, _DENSE_FEATURES, generator=generator),
        torch.randint(_ROWS, (_TABLES * batch * _BAG_SIZE,), generator=generator),
        torch.arange(_TABLES * batch + 1) * _BAG_SIZE,
    )


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.qkv, self.projection = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp = nn.Sequential(nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(self.attention_norm(hidden)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.mlp(self.mlp_norm(hidden))


class _Transformer(nn.Module):
    """A small decoder, which gives the logits of the next token."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(_VOCABULARY, _WIDTH), nn.Parameter(torch.randn(length, _WIDTH))
        self.layers = nn.Sequential(*(_Layer() for _ in range(_LAYERS)))
        self.norm, self.head = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.norm(self.layers(self.tokens(token_ids) + self.positions)[:, -1]))
