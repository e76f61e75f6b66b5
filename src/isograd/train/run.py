"""The plumbing of a training run: its rounds, steps, evaluations, logs and final model."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import save_file

from isograd.config.files import to_yaml
from isograd.config.methods import METHODS, MethodConfig
from isograd.core.errors import InputError, notify
from isograd.data.records import Encoder
from isograd.engine.example import Batch
from isograd.engine.loading import merge_lora, pick_device
from isograd.losses.base import Loss
from isograd.train.folder import RunFolder, default_output
from isograd.train.models import training_engine
from isograd.train.progress import Display
from isograd.train.schedule import Draw, Schedule

T = TypeVar("T")
Metrics = dict[str, float]


class Run:
    """Creating a run does only what is quick, so that bad input is found before the weights load."""

    def __init__(self, config: MethodConfig) -> None:
        self.config = config
        self.method = next(name for name, kind in METHODS.items() if isinstance(config, kind))
        config.output = config.output or default_output(self.method)
        self.folder = RunFolder(config.output, config.overwrite)
        pick_device(config.device)
        self.encoder = Encoder(config.model, config.max_length)
        self.steps_done = 0
        self.evaluations: dict[int, Metrics] = {}

    def load(self, records: int) -> None:
        self.schedule = Schedule(self.config, records)
        self.engine = training_engine(self.config)
        assert self.engine.optimizer is not None
        self._rates = [(group, group["lr"]) for group in self.engine.optimizer.param_groups]

    def train(self, play_round: Callable[[list[Draw]], None], evaluate: Callable[[], Metrics]) -> None:
        """Call `play_round`, which takes the steps, until the schedule ends. Then save the model."""
        self._evaluate = evaluate
        self._display = Display(self.schedule.steps)
        try:
            if self.config.eval_data:
                self._held_out()
            self.folder.start(to_yaml(_with_absolute_paths(self.config), self.method))
            for draws in self.schedule.rounds():
                self._clock = time.perf_counter()
                play_round(draws)
        finally:
            self._display.close()
            # Also after an error: the steps that were taken are not lost.
            if self.steps_done:
                self._save_model()
                self._display.say(f"The model after {self.steps_done} steps is in {self.folder.path / 'model'}")

    def passes(self, batches: Sequence[T]) -> Iterator[T]:
        """A round's batches, as often as the schedule uses them."""
        for batch in [*batches] * self.schedule.passes:
            if self.steps_done < self.schedule.steps:
                yield batch

    def step(self, batch: Batch, loss: Loss, more_metrics: Mapping[str, float] | None = None, **options: Any) -> None:
        step = self.steps_done + 1
        for group, rate in self._rates:
            group["lr"] = rate * self.schedule.rate_factor(step)
        self.engine.forward_backward(batch, loss, **options)
        row = {"step": step, **self.engine.optim_step(self.config.max_grad_norm), **(more_metrics or {})}
        row |= {"lr": self._rates[0][0]["lr"], "step_time": time.perf_counter() - self._clock}
        self.steps_done = step
        if "skipped" in row:
            notify(f"step {step} is skipped: its gradient is not finite, so the weights stay as they were")
        if step == 1:
            row |= {f"initial_eval_{name}": value for name, value in self.evaluations.get(0, {}).items()}
        every = self.config.eval_every or self.schedule.steps
        try:
            self._display.step(row)
            if self.config.eval_data and (step % every == 0 or step == self.schedule.steps):
                row |= {f"eval_{name}": value for name, value in self._held_out().items()}
        finally:
            self.folder.append("metrics.jsonl", [row])
        self._clock = time.perf_counter()

    def _held_out(self) -> Metrics:
        metrics = self.evaluations[self.steps_done] = self._evaluate()
        self._display.evaluation(self.steps_done, metrics)
        return metrics

    def _save_model(self) -> None:
        model, path = self.engine.model, self.folder.path
        self._export(model.module, path / "model")
        if model.value_head is not None:
            save_file(model.value_head.state_dict(), path / "model" / "value_head.safetensors")
        if self.config.merge_lora:
            self._export(merge_lora(model.module), path / "merged")

    def _export(self, model: Any, folder: Path) -> None:
        model.save_pretrained(folder, **({"save_embedding_layers": False} if hasattr(model, "get_base_model") else {}))
        with suppress(InputError):  # a model that trains on token ids may have no tokenizer
            self.encoder.tokenizer.save_pretrained(folder)


def _with_absolute_paths(config: MethodConfig) -> MethodConfig:
    """So that config.yaml repeats the run from any directory."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return [absolute(item) for item in value]
        local = value and (Path(value).exists() or ".py:" in value)
        return str(Path(value).absolute()) if local else value

    names = {"model", "teacher", "data", "eval_data", "reward", "loss"} & type(config).model_fields.keys()
    return config.model_copy(update={name: absolute(getattr(config, name)) for name in names})
