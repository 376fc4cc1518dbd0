"""The transformer in PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orchestrator.job import Context, TorchJob
from orchestrator.workloads import settings_for
from orchestrator.workloads.params import Settings
from orchestrator.workloads.torch_parts import feed, glorot
from orchestrator.workloads.transformer.data import EMBEDDING_STD, LEARNING_RATE, count_tokens, heads, sequences


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = heads(width)
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.query_key_value(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Decoder(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(settings.vocabulary, settings.size) * EMBEDDING_STD)
        self.positions = nn.Parameter(torch.randn(settings.sequence_length, settings.size) * EMBEDDING_STD)
        self.blocks = nn.Sequential(*(Block(settings.size) for _ in range(settings.depth)))
        self.norm = nn.LayerNorm(settings.size)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(functional.embedding(tokens, self.tokens) + self.positions)
        return functional.linear(self.norm(x), self.tokens)


def next_token_loss(model: nn.Module, batch: Any) -> Tensor:
    return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


def build(ctx: Context) -> TorchJob:
    settings = settings_for("transformer", ctx)
    return TorchJob(
        model=Decoder(settings).apply(glorot),
        data=feed(sequences(settings, ctx), settings, ctx),
        loss=next_token_loss,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=LEARNING_RATE, eps=1e-8),
        shard=[Block],
        count=count_tokens,
        unit="tokens",
    )
