"""INSPO's population: instructions, weighted by the rewards that they lately earned."""

import math
from collections.abc import Mapping
from random import Random
from statistics import fmean


class Population:
    def __init__(self, rewards: Mapping[str, list[float]], window: int) -> None:
        self.rewards, self.window = dict(rewards), window

    def weight(self, text: str) -> float:
        return fmean(self.rewards[text] or [0.0])

    def note(self, text: str, reward: float) -> None:
        self.rewards[text] = [*self.rewards.get(text, []), reward][-self.window :]

    def ranked(self) -> list[str]:
        return sorted(self.rewards, key=lambda text: -self.weight(text))

    def draw(self, temperature: float, draw: Random) -> str:
        texts = self.ranked()
        top = self.weight(texts[0])
        return draw.choices(texts, [math.exp((self.weight(text) - top) / temperature) for text in texts])[0]

    def halve(self) -> None:
        self.rewards = {
            text: self.rewards[text] for text in self.ranked()[: math.ceil(len(self.rewards) / 2)]
        }
