"""Sampling from verl's rollout servers."""

import time
import uuid
from collections.abc import Mapping
from typing import Any

from saltus.engine.chat.template import Template
from saltus.engine.generation import Request
from saltus.errors import SaltusError
from saltus.records import SAMPLED, Call


class RolloutServerModel:
    """Samples for one episode. Its requests share an id, so they reach the server that cached its prefix."""

    def __init__(
        self, client: Any, sampling: Mapping[str, Any], template: Template, context_length: int
    ) -> None:
        self.template, self.context_length = template, context_length
        self._client, self._sampling, self._id = client, sampling, uuid.uuid4().hex
        self.versions: list[int] = []
        """The versions of the weights that generated any part of a reply."""
        self.seconds = 0.0

    async def sample(self, request: Request) -> Call:
        if request.choices:
            raise SaltusError("verl cannot constrain a reply to choices; set +saltus.agent.use_choices=false")
        if request.stop:
            raise SaltusError("under verl a reply cannot end at a text; do without stop and reasoning_tokens")
        ends = self.template.end_tokens
        sampling = {**self._sampling, "max_tokens": request.max_tokens, "stop_token_ids": sorted(ends)}
        start = time.perf_counter()
        output = await self._client.generate(
            self._id, prompt_ids=list(request.prompt), sampling_params=sampling
        )
        self.seconds += time.perf_counter() - start

        # Not a SaltusError: these break one episode, and say nothing of the next.
        reply, logprobs = tuple(output.token_ids), tuple(output.log_probs or ())
        if not reply or output.stop_reason in ("abort", "aborted"):
            raise RuntimeError("the rollout server aborted a reply")
        if self._sampling.get("logprobs") and len(logprobs) != len(reply):
            raise RuntimeError(f"the rollout server gave {len(logprobs)} logprobs for {len(reply)} tokens")

        stated = (output.extra_fields.get(key) for key in ("min_global_steps", "max_global_steps"))
        self.versions += [version for version in stated if version is not None]
        # vLLM's "stop" and "length" both arrive as "completed", and it may know end tokens that we do not.
        cut_off = len(reply) >= request.max_tokens and reply[-1] not in ends
        return Call(
            prompt=request.prompt,
            reply=reply,
            origins=SAMPLED * len(reply),
            logprobs=logprobs,
            text=self.template.decode(reply if cut_off else reply[:-1]),
            temperature=self._sampling["temperature"],
            cut_off=cut_off,
            version=max(self.versions, default=0),
        )
