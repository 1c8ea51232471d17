"""The engine: tokens in, samples and scores out."""

import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from saltus.engine import fast_paths, hub, loading, passes, probe, scoring, tiny, tree
from saltus.engine.adapters import Adapter, Switch
from saltus.engine.budgets import ALONE, Budgets, Footprint
from saltus.engine.cache import TreeCache
from saltus.engine.cpu_threads import THREADS
from saltus.engine.generation import Generation, Request
from saltus.engine.grammar import Grammar
from saltus.engine.guidance import Guide
from saltus.engine.head import ValueHead
from saltus.engine.network import Network, seeded
from saltus.engine.passes import MicroBatch
from saltus.engine.remote import Samplers
from saltus.engine.rows import RowCache
from saltus.engine.sampler import Job, Sampler
from saltus.engine.scoring import Scores
from saltus.engine.settings import EngineSettings, ModelSettings
from saltus.engine.template import Template
from saltus.engine.trainable import Trainability
from saltus.engine.vision import Vision, takes_images
from saltus.errors import SaltusError
from saltus.files import os_errors
from saltus.records import Call, Ids

log = logging.getLogger("saltus")
T = TypeVar("T")


class Engine:
    """A model that samples and trains on the token tree. It takes over the `model` that it is given."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        model_settings: ModelSettings | None = None,
        settings: EngineSettings | None = None,
        *,
        seed: int = 0,
        deterministic: bool = False,
        vision: Vision | None = None,
        beside: Footprint = ALONE,
    ) -> None:
        model_settings, self.settings = model_settings or ModelSettings(), settings or EngineSettings()
        self.deterministic, self.model_settings = deterministic, model_settings
        self.guide: Guide | None = None
        self.samplers: Samplers | None = None
        self._blank: Any = loading.with_same_weights(model)
        self.version = 0
        """How many optimiser steps the weights have taken."""
        self.rounding = 0.0
        """The mean gap between the sampler and the trainer, in nats a token, that rounding last caused."""
        if model_settings.template:
            try:
                tokenizer.chat_template = Path(model_settings.template).read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise SaltusError(f"model.template should be a Jinja file in UTF-8 ({error})") from None
        ends = model.generation_config.eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or []
        rows = len(model.get_input_embeddings().weight)
        self.template = Template(
            tokenizer, ends, model_settings.date, model_settings.template_options, vision, rows
        )

        THREADS.limit()
        device = loading.choose_device(self.settings.device)
        precision = loading.choose_precision(self.settings.dtype, device)
        self.has_adapter = bool(model_settings.lora_rank)
        self.model, trunk = loading.make_trainable(model, model_settings, seed)
        self._place(device)
        self.parameters = {
            name: weight for name, weight in self.model.named_parameters() if weight.requires_grad
        }
        self._reference: dict[str, Tensor] = {}
        recompute = self.settings.checkpoint_activations
        recompute = device.type == "cuda" if recompute is None else recompute
        self.network = Network(model, precision, recompute, vision)
        if device.type == "cpu" and not deterministic:  # The number of threads changes the last digits.
            self.network.decoder.register_forward_pre_hook(lambda *_: THREADS.follow_load())
        self.states = self._choose_states(trunk, beside)
        if device.type == "cuda":  # A critic or a judge is given these settings, and so keeps to the plan.
            self.settings = self.settings.model_copy(update={"cache_tokens": self.budgets.cache_tokens})
        self._trainability = Trainability(self.network, self.template, model_settings)
        self._sampler = Sampler(
            self.states, deterministic, Switch(self.parameters, self.states.weights_changed)
        )
        longest = getattr(self.network.config, "max_position_embeddings", None) or self.budgets.cache_tokens
        self.context_length: int = min(longest, self.budgets.cache_tokens)

    @classmethod
    def load(
        cls,
        model_settings: ModelSettings,
        settings: EngineSettings | None = None,
        *,
        seed: int = 0,
        deterministic: bool = False,
        tiny_tokenizer: Callable[[], Any] = tiny.tiny_tokenizer,
        merge: bool = False,
        beside: Footprint = ALONE,
    ) -> Self:
        """Load the named model. The tiny one has no tokenizer of its own, and asks for one.

        With `merge`, the name may be an adapter's folder. The result is then only of use to `save_merged`.
        """
        settings = settings or EngineSettings()
        device = loading.choose_device(settings.device)
        precision = loading.choose_precision(settings.dtype, device)
        if shape := tiny.tiny_shape(model_settings.name):
            tokenizer = tiny_tokenizer()
            model = tiny.tiny_model(tokenizer, *shape, seed)
        else:
            stored_as = precision if model_settings.lora_rank else torch.float32
            model, tokenizer = loading.load_pretrained(
                model_settings.name, stored_as, device, model_settings.quantize, merge
            )
        vision, options = None, model_settings.image_options
        if takes_images(model.config):
            vision = loading.load_vision(model, model_settings.name, options)
        elif options:
            raise SaltusError(f"{model_settings.name} is given no images, so leave out model.image_options")
        return cls(
            model,
            tokenizer,
            model_settings,
            settings,
            seed=seed,
            deterministic=deterministic,
            vision=vision,
            beside=beside,
        )

    @classmethod
    def load_frozen(cls, name: str, settings: EngineSettings | None = None) -> Self:
        """A new adapter changes nothing, and with one the weights are held at the engine's precision."""
        log.info("Loading %s", name)
        return cls.load(ModelSettings(name=name, lora_rank=1, top_layers=1), settings)

    def _place(self, device: torch.device) -> None:
        self.model.to(device)

    def _choose_states(self, trunk: int, beside: Footprint) -> TreeCache | RowCache:
        network, settings = self.network, self.settings
        probe.check_head(network)
        reason = probe.why_not_tree(network, trunk) if settings.share_prefixes else None
        if reason:
            log.warning(
                "%s runs row by row, which is slower, because %s", type(network.model).__name__, reason
            )
        network.use_tree_attention(shared := settings.share_prefixes and not reason)
        if shared:
            fast_paths.enable(network, settings, trunk)
        elif settings.cache_bits:
            raise SaltusError("engine.cache_bits needs a model that runs on the token tree; leave it out")
        network.computed = 0
        self.budgets = Budgets.choose(settings, network, trunk, beside)
        if not shared:
            return RowCache(network, self.budgets)
        return TreeCache(network, self.budgets, trunk, int8=settings.cache_bits == 8)

    @property
    def shares_prefixes(self) -> bool:
        return isinstance(self.states, TreeCache)

    def run(self, work: Coroutine[Any, Any, T], goes_on: bool = False) -> T:
        """Run `work`, which may call `sample` many times at once, and return its result.

        `goes_on` says that it always follows straight on the last, so that it may use what that cached.
        """
        if self.deterministic and not goes_on:
            self.states.clear()  # A cached value's last digits depend on the batch that computed it.
        with ExitStack() as stack:
            try:
                if self.samplers:
                    stack.enter_context(self.samplers.ready())
            except BaseException:
                work.close()  # Or Python warns that it was never awaited.
                raise
            return self._sampler.run(work)

    def stream(self) -> AbstractContextManager[int]:
        """Mark an episode as live, so that its place in the cache is kept. Gives `Request.stream`."""
        return self._sampler.stream()

    async def sample(self, request: Request, watch: Callable[[Ids], object] | None = None) -> Call:
        """`watch` is shown the unfinished reply at each token, on the model's thread."""
        if not request.prompt or not 0 < request.longest_reply <= self.context_length - len(request.prompt):
            raise SaltusError(
                f"a prompt and its reply must each have a token, and fit in {self.context_length} tokens"
            )
        if self.samplers:
            return await self.samplers.sample(request)
        if self.guide and self.guide.beams and not request.schema:
            return await self.guide.search(request, self._sample)
        return await self._sample(request, None, watch)

    async def _sample(
        self, request: Request, begun: Call | None, watch: Callable[[Ids], object] | None = None
    ) -> Call:
        generation = Generation(request, self.template.end_tokens, self.template.decode)
        if begun:
            generation.tokens += begun.reply
            generation.logprobs += begun.logprobs
        generation.watch = watch
        generation.tilt = self.guide.tilt if self.guide and not self.guide.beams else None
        if request.schema and not request.choices:
            generation.grammar = Grammar(request.schema, self.template, len(self.network.head.weight))
        await self._sampler.complete(generation)
        return generation.call(self.version)

    async def compute(self, function: Callable[[], T], stream: int = 0, adapter: Adapter | None = None) -> T:
        """Inside `run`, call `function` on the model's thread, while no reply is being written."""
        await self._sampler.complete(job := Job(Request((), 0, stream=stream, adapter=adapter), function))
        return job.result

    def score(self, calls: Sequence[Call], *, entropy: bool = False) -> Scores:
        """Score the calls, each under its own temperature and choices. With gradients on, it is one pass."""
        calls = [call for call in calls if call.scored]
        if not calls:
            nothing = torch.zeros(0, device=self.network.device)
            return Scores(nothing, nothing if entropy else None)
        if torch.is_grad_enabled():
            self._trainability.check(calls)
            return passes.score_at_once(self.states, calls, entropy)
        # A group is held as keys and values alone. It must be large beside the path that it repeats.
        budget = max(4 * self.budgets.batch_tokens, 2 * max(len(call.prompt + call.reply) for call in calls))
        return scoring.in_order(calls, passes.score_in_groups(self.states, calls, entropy, budget))

    def differs_only_by_rounding(self, call: Call) -> bool:
        """Whether these very weights sampled the call, in arithmetic that scoring will not reproduce."""
        is_exact = self.network.precision == torch.float32 and not (self.settings.cache_bits or self.samplers)
        return not is_exact and bool(call.logprobs) and call.version == self.version and not self.guide

    def hidden(self, calls: Sequence[Call]) -> Tensor:
        """The final hidden state before each scored token, from one pass."""
        return scoring.states_before(calls, *passes.compute_at_once(self.states, calls))

    def micro_batches(self, calls: Sequence[Call], *, entropy: bool = False) -> Iterator[MicroBatch]:
        """Score calls for training, some at a time: their indices, and their scores.

        Each call must have a scored token. Call `backward` on each micro-batch before asking for the next;
        the gradient is whole only after the last.
        """
        self._trainability.check(calls)
        if isinstance(self.states, TreeCache):
            return passes.score_in_slices(self.states, calls, entropy, self.budgets.batch_tokens)
        return passes.score_in_groups(self.states, calls, entropy, self.budgets.batch_tokens)

    def fits_one_pass(self, calls: Sequence[Call]) -> bool:
        contexts = set(map(scoring.context_of, calls))
        size = len(tree.pack(contexts).tokens) if self.shares_prefixes else sum(map(len, contexts))
        return size <= self.budgets.batch_tokens

    def summed(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Over all the micro-batches, of which other ranks may have had some."""
        return dict(metrics)

    def gradient_norm(self) -> Tensor:
        gradients = [weight.grad for weight in self.trainable().values() if weight.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    def sibling(self, seed: int) -> "Engine":
        """An engine on these very frozen weights, and their cache, with its own copy of those that train."""
        model = loading.with_same_weights(self._blank, frozen_only=True)
        other = Engine(
            model,
            self.template.tokenizer,
            self.model_settings,
            self.settings,
            seed=seed,
            deterministic=self.deterministic,
            vision=self.network.vision,
        )
        with torch.no_grad():
            for name, weight in other.parameters.items():
                weight.copy_(self.parameters[name])
        if isinstance(self.states, TreeCache) and isinstance(other.states, TreeCache):
            other.states.clear()
            other.states.lender = self.states
        return other

    def add_value_head(self, outputs: int, seed: int) -> None:
        network = self.network
        with seeded(seed):
            network.value_head = ValueHead(network.head.weight.shape[1], outputs).to(network.device)
        self.parameters |= dict(network.value_head.named_parameters("value_head"))

    def values(self, calls: Sequence[Call]) -> Tensor:
        """A row for the state before each scored token."""
        found = self.score(calls).values
        head = self.network.value_head
        assert head
        return head.weight.new_zeros(0, head.out_features) if found is None else found

    @torch.no_grad()
    def values_after(self, sequences: Sequence[Ids]) -> Tensor:
        """A row for each. It keeps to its own cache, so it can be called while a sibling samples."""
        assert self.network.value_head
        hidden = self.states.last_states(sequences) if isinstance(self.states, TreeCache) else None
        if hidden is None:
            if self.shares_prefixes:
                half = len(sequences) // 2
                return torch.cat([self.values_after(sequences[:half]), self.values_after(sequences[half:])])
            hidden = torch.stack([self.network.row(ids)[-1] for ids in sequences])
        return self.network.value_head(hidden)

    def lower_budgets(self, longest: int) -> None:
        """Call this when training on rows of up to `longest` tokens has run out of memory."""
        self.budgets.lower(longest)
        self.states.clear()

    def weights_changed(self) -> None:
        """Call this after each optimiser step."""
        self.version += 1
        self.states.weights_changed()

    def forget(self) -> None:
        """Drop all that is cached of the text that has been read."""
        self.states.clear()
        self.template.forget()

    def keep_reference(self, wanted: bool = True) -> Mapping[str, Tensor]:
        """Copy the present weights as the reference, and give the copy."""
        self._reference = {
            name: weight.detach().clone() for name, weight in self.parameters.items() if wanted
        }
        return self._reference

    def move_reference(self, share: float) -> None:
        """Towards the present weights."""
        for name, weight in self.parameters.items():
            self._reference[name].lerp_(weight.detach(), share)

    @contextmanager
    def reference(self) -> Iterator[None]:
        """Inside, `score` asks the reference, without gradients."""
        if not self._reference:
            raise RuntimeError("call keep_reference before training")
        switch = Switch(self.parameters, lambda: None)  # Scoring reads only frozen layers from the cache.
        try:
            self.network.packing.paused = True
            switch.to(Adapter("reference", self._reference))
            with torch.no_grad():
                yield
        finally:
            switch.to(None)
            self.network.packing.paused = False

    @property
    def kept_reference(self) -> Mapping[str, Tensor]:
        return self._reference

    def trainable(self) -> Mapping[str, Tensor]:
        """All that an optimiser should step."""
        return self.parameters

    def trained(self) -> dict[str, Tensor]:
        """The weights that train, whole and in main memory."""
        return {name: weight.detach().cpu().contiguous() for name, weight in self.parameters.items()}

    def shapes(self) -> dict[str, torch.Size]:
        return {name: weight.shape for name, weight in self.parameters.items()}

    @torch.no_grad()
    def take(self, weights: Mapping[str, Tensor]) -> None:
        """New values for the weights that train."""
        for name, weight in self.parameters.items():
            weight.copy_(weights[name])
        self.states.clear()

    def save(self, folder: Path) -> None:
        """Write the adapter or the model in the Hugging Face layout."""
        self.save_weights(folder)
        with os_errors(folder):
            if self.network.vision:
                self.network.vision.processor.save_pretrained(folder)
            self.template.tokenizer.save_pretrained(folder)

    def save_weights(self, folder: Path, **options: Any) -> None:
        # Left to decide, peft asks the hub whether the vocabulary grew.
        options |= {"save_embedding_layers": False} if self.has_adapter else {}
        with os_errors(folder), loading.quietly():
            self.model.save_pretrained(folder, **options)
        (folder / "README.md").unlink(missing_ok=True)  # peft's model card is a blank form.

    def save_merged(self, folder: Path) -> None:
        """Write a whole model, with any adapter merged into it. The engine cannot be used afterwards."""
        if self.has_adapter:
            self.model, self.has_adapter = self.model.merge_and_unload(), False
        self.save(folder)

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """Those that train, from what `save` wrote."""
        if self.has_adapter:
            return loading.read_adapter(folder, self.shapes())
        saved = loading.load_model(str(folder), hub.FROM_DISK, dtype=torch.float32).state_dict()
        return {key: saved[key] for key in self.parameters}

    def load_adapter(self, folder: Path, name: str) -> Adapter:
        """What `restore` would put in place, for a request to ask for. Any thread may call this."""
        with loading.reading("adapter", folder):
            saved = self.read_weights(folder)
        return Adapter(name, {key: saved[key].to(own, copy=True) for key, own in self.parameters.items()})

    def restore(self, folder: Path) -> None:
        """Take over the weights that `save` wrote."""
        self.take(self.read_weights(folder))
