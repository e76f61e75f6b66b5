"""Copy each step's metrics to TensorBoard and Weights & Biases. The run continues if one of them fails."""

import importlib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from isograd.config.options.training import TrainConfig
from isograd.core.errors import InputError, needing_extra, notify
from isograd.runtime.redaction import redact


class _TensorBoard:
    def __init__(self, options: dict[str, Any], folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1, flush_secs=10)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class _WeightsAndBiases:
    """Logs to a W&B run of its own, beside any that the caller has open.

    W&B's steps cannot go back, so a resumed run becomes a new W&B run in the same group.
    """

    def __init__(self, options: dict[str, Any], folder: Path, steps_done: int) -> None:
        import wandb

        group = folder.resolve().name
        name = f"{group}-from-{steps_done}" if steps_done else group
        self._run = wandb.init(
            dir=folder,
            name=name,
            group=group,
            config={option: _redacted(value) for option, value in options.items()},
            reinit="create_new",
            id=uuid.uuid4().hex if wandb.run else None,  # a WANDB_RUN_ID is that of the caller's run, as in a sweep
            # The command line, the terminal's output and a repository's address may all hold secrets.
            settings=wandb.Settings(x_disable_meta=True, console="off", disable_git=True, save_code=False),
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


_KINDS: dict[str, Any] = {"tensorboard": _TensorBoard, "wandb": _WeightsAndBiases}


def check_installed(config: TrainConfig) -> None:
    """Check that each tracker's package is installed, before the run has cost anything."""
    for name in config.trackers or ():
        with needing_extra(name):
            importlib.import_module(name)


class Trackers:
    """Sends metrics to the trackers of these names. `options` are those of config.yaml."""

    def __init__(self, names: Sequence[str], options: dict[str, Any], folder: Path, steps_done: int) -> None:
        self._open: dict[str, Any] = {}
        for name in dict.fromkeys(names):
            try:
                self._open[name] = _KINDS[name](options, folder, steps_done)
            except Exception as error:
                raise InputError(f"cannot start the tracker {name}: {redact(str(error))}") from error

    def log(self, row: Mapping[str, float]) -> None:
        """Send one step's metrics to every tracker."""
        for name, tracker in list(self._open.items()):
            with self._dropped_on_error(name):
                tracker.log(int(row["step"]), {key: value for key, value in row.items() if key != "step"})

    def close(self) -> None:
        """Send what is still buffered, and close the trackers."""
        for name, tracker in list(self._open.items()):
            with self._dropped_on_error(name):
                tracker.close()

    @contextmanager
    def _dropped_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            del self._open[name]
            notify(f"the tracker {name} failed, and the run goes on without it: {redact(str(error))}")
