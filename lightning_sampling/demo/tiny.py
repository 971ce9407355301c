"""Define a transformer that is small enough to learn something on two CPU cores in seconds."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from lightning_sampling.demo.task import LanguageModelTask
from lightning_sampling.lm.batch import LanguageModelBatch


class Block(nn.Module):
    """One transformer layer: attention and a feed-forward network, each after a layer norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, states: Tensor, visible: Tensor) -> Tensor:
        query, key, value = (
            self.attend(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, visible[:, None])
        states = states + self.project(attended.transpose(1, 2).flatten(2))
        return torch.add(states, self.mix(states))


class Transformer(nn.Module):
    """A causal transformer in which packed documents do not attend to each other."""

    def __init__(
        self, vocab_size: int, max_length: int, width: int, layers: int, heads: int
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_length, width)
        nn.init.normal_(self.positions.weight, std=0.1)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        # A token sees back only as far as its position, which is to its own document's start.
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        distance = places[:, None] - places
        visible = (distance >= 0) & (distance <= position_ids[:, :, None])
        states = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            states = block(states, visible)
        # The result is copied, since FSDP cannot hook the backward pass of a view.
        return torch.clone(self.head(states))


class TinyLanguageModel(LanguageModelTask):
    """The default model of the `train` command, trained from scratch."""

    def __init__(
        self, vocab_size: int, max_length: int, width: int, layers: int, heads: int, lr: float
    ) -> None:
        super().__init__(lr)
        self.model = Transformer(vocab_size, max_length, width, layers, heads)

    def list_fsdp_units(self) -> Iterable[nn.Module]:
        return [*self.model.blocks, self.model]

    def forward(self, batch: LanguageModelBatch) -> Tensor:
        logits: Tensor = self.model(batch.input_ids, batch.position_ids)
        return logits
