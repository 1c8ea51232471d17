"""A head that gives numbers in place of tokens, which makes an engine a critic."""

import torch
from torch import Tensor, nn

SCALE = 4.0
"""The length that hidden states are given. Theirs differs a hundredfold between models, and would decide
how fast the head learns."""


class ValueHead(nn.Linear):
    def __init__(self, width: int, outputs: int, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            super().__init__(width, outputs)
            nn.init.normal_(self.weight, std=0.01)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(SCALE * nn.functional.normalize(input.float(), dim=-1))
