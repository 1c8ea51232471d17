"""The training loop: source -> episodes -> signals -> credit -> objective -> update. It names no method."""

import copy
import logging
import shlex
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from saltus import files
from saltus.credit import Context
from saltus.credit.estimators import with_advantages
from saltus.errors import SaltusError
from saltus.recipe.checks import check_trains
from saltus.recipe.cluster_checks import check_cluster
from saltus.recipe.load import code_of, load_recipe
from saltus.recipe.schema import Recipe
from saltus.records import Episode
from saltus.report.cohorts import TEST, phase_title
from saltus.report.progress import Progress
from saltus.rollout.cut_offs import with_cut_off_penalty
from saltus.rollout.episodes import check_any_works
from saltus.rollout.tally import tally
from saltus.seeds import derive
from saltus.train.advice import Adviser, is_tied
from saltus.train.checkpoints import State, read_state, reading, writing
from saltus.train.cluster.ahead import check_can_sample_ahead
from saltus.train.cluster.placing import Cluster, follow_if_launched
from saltus.train.critic import CRITIC
from saltus.train.data import DataRecord, as_first_split
from saltus.train.folder import folder_for
from saltus.train.held_out import stored_openings, with_openings
from saltus.train.lifecycle import OpenRun, open_run
from saltus.train.log_splits import as_tested
from saltus.train.setup import make_arena
from saltus.train.stages import Stage, make_stages
from saltus.train.start import check_source, source_digest, with_adapter_settings
from saltus.train.summary import Summary, read_summary
from saltus.train.trackers import Trackers, check_trackers
from saltus.train.validation import Evaluator

log = logging.getLogger("saltus")


def train(
    recipe: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Summary:
    """Train as a recipe says: a bundled name, a TOML file, or a run folder.

    `changes` maps dotted keys to values, as `--set` does.
    """
    follow_if_launched()
    resolved = trainable(recipe, changes)
    resolved.judge.key()
    folder = folder_for(recipe, out, resume)
    out = folder.path
    check_source(resolved.model, out)
    with open_run(folder, resume, progress) as run, Cluster(resolved, out) as cluster:
        if not folder.recipe.exists():
            Progress(resolved.updates, "set-up").write(out)
        cluster.start()
        run.interrupts.install()  # Ray sets handlers of its own.
        if folder.recipe.exists():
            resolved = cluster.recipe = folder.reconcile(resolved, changes)
        state = read_state(last) if (last := folder.checkpoints.last()) else State()
        summary = read_summary(folder.summary) if folder.summary.exists() else None
        is_finished = summary and summary.updates >= max(state.update, resolved.updates)
        if summary and is_finished and not (last and summary.after.broken):
            if not folder.report.exists() or folder.report.stat().st_mtime < folder.summary.stat().st_mtime:
                folder.write_report()
            log.warning("%s is finished, so there is nothing left to do; raise train.updates to go on", out)
            return summary
        if not last and folder.weights(resolved).exists():
            raise SaltusError(
                f"{out} has trained weights but no checkpoint to go on from; choose another --out"
            )
        done = f"update {state.update} of the whole run's {resolved.updates}"
        run.display.say(f"Resuming {out} after {done}" if last else f"Starting a run in {out}")
        return Run(resolved, run, state, cluster).run()


def trainable(name: str | Path, changes: Mapping[str, Any] | None) -> Recipe:
    if (recipe := load_recipe(name, changes)).evolve:
        raise SaltusError(f"{name} has an evolve.method, which changes no weights; run it with saltus evolve")
    recipe = with_adapter_settings(recipe)
    check_trains(recipe)
    check_cluster(recipe)
    check_can_sample_ahead(recipe)
    check_trackers(recipe.output)
    return recipe


class Run:
    """One training run. `state` describes the last whole update, and is replaced when the next is whole."""

    def __init__(self, recipe: Recipe, run: OpenRun, state: State, cluster: Cluster) -> None:
        self.recipe, self.open_run, self.state = recipe, run, state
        folder, display = run.folder, run.display
        self.folder, self.display, self.interrupts = folder, display, run.interrupts
        self.started, self.code = time.monotonic() - state.seconds, code_of(recipe)
        checkpoint = folder.checkpoints.last()
        arena, tasks = make_arena(recipe, display, checkpoint, cluster)
        self.data = DataRecord(folder, recipe, arena, tasks)
        if checkpoint:
            self.data.check()
            tasks = as_first_split(folder, as_tested(folder, tasks, arena))
            state.openings = state.openings or stored_openings(folder.path)
        self.engine, self.spent, self.adviser = arena.engine, arena.spent, Adviser()
        state.check_start(source_digest(recipe.model), recipe.model.name)
        self.trainer_state = arena.trainer_state
        state.check_tokenizer(self.engine.template.digest)
        self.trackers = Trackers(recipe, folder.path, state.update)
        stages = make_stages(recipe, arena, tasks, folder.path, cluster)
        self.evaluator = Evaluator(stages[-1].source, recipe.eval, folder, display)
        self.stages = [stage for stage in stages if state.update <= stage.end] or stages[-1:]
        if checkpoint:
            with reading(checkpoint):
                self.engine.restore(checkpoint)
            self.engine.version = state.version
        self.stage = first = self.stages[0]
        first.begin(self.interrupts.hold)
        # Between two stages, either's learner may have been saved, and neither's is needed.
        if checkpoint and first.start < state.update and (state.update < first.end or first is stages[-1]):
            with reading(checkpoint):
                first.restore(checkpoint)

    def run(self) -> Summary:
        # Played before anything is written, so that a faulty set-up leaves no run behind.
        before = None if "before" in self.state.tests else self.play_test("before", self.state)
        again = f"saltus train {shlex.quote(str(self.folder.path))} --resume"
        with self.open_run.resumable(self.save, self.is_blank, again):
            self.folder.begin(self.recipe, self.state.update)
            if before:
                self.evaluator.record_test("before", before, self.state)
            with self.trackers:
                for stage in self.stages:
                    self.run_stage(stage)
            self.save()
            return self.finish()

    def is_blank(self) -> bool:
        return not (self.state.update or self.folder.checkpoints.last())

    def run_stage(self, stage: Stage) -> None:
        if stage is not self.stages[0]:
            stage.begin(self.interrupts.hold)
            self.stage = stage
        self.display.stage(stage.name, self.state.update - stage.start, stage.settings.updates)
        self.write_progress(stage.name)
        self.validate(stage)  # An interrupt may have come between an update and its validation.
        while self.state.update < stage.end:
            with self.trainer_state.after(self.state.update):
                self.update(stage)
            self.write_progress(stage.name)
            self.validate(stage)
            if self.state.update % self.recipe.output.checkpoint_every == 0:
                self.save()
        if stage is not self.stages[-1] and stage.name not in self.state.tests:
            self.evaluator.record_test(stage.name, self.play_test(stage.name, self.state), self.state)

    def play_test(self, name: str, state: State) -> list[Episode]:
        self.write_progress(phase_title(TEST + name))
        return self.evaluator.play_test(state)

    def write_progress(self, stage: str) -> None:
        left, is_last = self.display.seconds_left, self.stage is self.stages[-1]
        Progress(self.recipe.updates, stage, left, is_last, self.state.tests).write(self.folder.path)

    def update(self, stage: Stage) -> None:
        state = copy.deepcopy(self.state)
        progress = (state.update - stage.start) / stage.settings.updates
        state.update += 1
        start, computed = time.monotonic(), self.engine.network.computed
        self.spent.clear()

        self.display.doing("playing")
        source_state = state.sources.setdefault(stage.name, {})
        played = stage.source.next_batch(state.update, source_state)
        if state.update == 1:
            check_any_works(played)
        played = played if stage.source.logged else with_cut_off_penalty(played)
        episodes, signalled = stage.prepare(played, state.update, source_state)
        sampled = time.monotonic()
        self.display.doing("learning")

        credit = stage.credit(episodes, Context(progress, state.estimators.setdefault(stage.name, {})))
        observed = stage.source.observe(state.update, episodes, credit, source_state)
        state.check_memories()
        batch = [(episode, given) for episode, given in zip(episodes, credit.credits, strict=True) if given]

        # From its first optimiser step until `release`, an interrupt waits for the update to be whole.
        learned = stage.learn(batch, progress, derive(self.recipe.seed, "minibatches", state.update))
        self.interrupts.hold()

        result = tally(played)
        metrics = {
            "update": state.update,
            "stage": stage.name,
            **result.metrics(),
            **signalled,
            **observed,
            **credit.metrics,
            **learned,
            **({"sampler_gap": self.engine.samplers.gap} if self.engine.samplers else {}),
            "computed_tokens": self.engine.network.computed - computed,
            **self.spent,
            "sampling_seconds": sampled - start,
            "training_seconds": time.monotonic() - sampled,
        }
        self.folder.record(
            metrics, with_advantages(episodes, credit.credits), self.recipe.output.max_episodes
        )
        state.version = self.engine.version
        state.broken += result.broken
        state.openings = with_openings(state.openings, [*played, *episodes])
        state.tied_updates = state.tied_updates + 1 if is_tied(episodes, credit) else 0
        self.state = state
        self.interrupts.release()
        self.trackers.send(stage.name, metrics, state.update)
        self.adviser.review(played, result, credit, bool(learned), state.tied_updates)
        self.display.update(metrics, state.update - stage.start, stage.settings.updates)

    def validate(self, stage: Stage) -> None:
        if stage is self.stages[-1] and self.evaluator.validation_due(self.state, stage.start, stage.end):
            self.trackers.send("validation", self.evaluator.validate(self.state).metrics(), self.state.update)
            if self.state.ranking[0] == self.state.update:
                self.save()

    def save(self) -> None:
        self.interrupts.hold()
        self.state.seconds = time.monotonic() - self.started
        self.data.write()
        self.folder.checkpoints.save(self.state, self.stage.save, self.recipe.output.keep_checkpoints)
        self.interrupts.release()

    def restore(self, checkpoint: Path) -> State:
        """Go back to an earlier update's weights, to export and test them. Gives what went with them."""
        with reading(checkpoint):
            self.engine.restore(checkpoint)
            if self.stage.guide:
                self.stage.guide.restore(checkpoint / CRITIC)
        self.engine.version += 1  # Samplers take only newer weights.
        earlier = read_state(checkpoint)
        return replace(self.state, sources=earlier.sources, openings=earlier.openings or self.state.openings)

    def finish(self) -> Summary:
        state, checkpoints, weights = self.state, self.folder.checkpoints, self.folder.weights(self.recipe)
        best = checkpoints.best(state)
        chosen = best if state.update in state.validations else None
        if chosen and chosen != checkpoints.path(state.update):
            state = self.restore(chosen)
        self.folder.summary.unlink(missing_ok=True)  # It describes the weights that are about to be replaced.
        with writing(weights), files.atomic(weights) as scratch:
            self.engine.save(scratch)
            if self.stage.guide:
                self.stage.guide.save(scratch / CRITIC)
        self.evaluator.record_test("after", self.play_test("after", state), state)
        files.write_json(self.folder.memory, state.memory)
        self.evaluator.source.export(self.folder.path)
        summary = Summary(
            before=state.tests["before"],
            warmup=state.tests.get("warmup"),
            after=state.tests["after"],
            updates=state.update,
            seconds=time.monotonic() - self.started,
            seed=self.recipe.seed,
            model=self.recipe.model.name,
            environment=self.recipe.env["name"],
            environment_version=self.evaluator.tasks.version,
            best_checkpoint=best.name if best else None,
            weights=str(weights),
            code=self.code,
            stages={name: state.tests[name] for name in self.recipe.stages},
            weights_update=read_state(chosen).update if chosen else None,
            broken=state.broken + sum(t.broken for t in (*state.tests.values(), *state.validations.values())),
        )
        summary.write(self.folder.summary)
        files.remove(self.folder.progress)
        self.folder.write_report()
        if self.folder.report.exists():
            self.display.say(f"The curves and episodes are in {self.folder.report}")
        return summary
