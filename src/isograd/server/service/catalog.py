"""Answer questions about models and checkpoints in the clients' formats, without waiting for the model's thread."""

import time
from datetime import UTC, datetime
from pathlib import Path

from isograd.config.options.serve import ServeConfig
from isograd.server.backend.training import TrainingBackend
from isograd.server.checkpoint_file import read_header
from isograd.server.results import Json
from isograd.server.store import KINDS, CheckpointKey, MissingError, Store


class Catalog:
    """Describes the models in memory and the checkpoints on disk."""

    def __init__(self, config: ServeConfig, backend: TrainingBackend, store: Store) -> None:
        self._model_name, self._backend, self._store = config.model, backend, store

    def model_info(self, model_id: str) -> Json:
        """Describe a model in memory. Clients load the tokenizer themselves, so a folder's path is made absolute."""
        name = self._model_name
        tokenizer = str(Path(name).resolve()) if Path(name).exists() else name
        return {
            "model_id": model_id,
            "model_name": name,
            "model_data": {"model_name": name, "tokenizer_id": tokenizer},
            **_lora_info(self._backend.learner(model_id).spec.rank),
        }

    def weights_info(self, path: str) -> Json:
        """Return the base model and the LoRA rank of a checkpoint."""
        header = read_header(self._store.file(CheckpointKey.parse(path)))
        return {"base_model": header["base_model"], **_lora_info(header["shape"]["rank"])}

    def checkpoints(self, model_id: str | None = None) -> list[Json]:
        """Describe the checkpoints of one model or of all, newest first."""
        return [self._checkpoint_info(key, header) for key, header in self._store.listing(model_id)]

    def training_runs(self, model_id: str | None = None) -> list[Json]:
        """Describe the models in memory and the models that have left a checkpoint, or only the one named."""
        runs = {}
        for key, header in reversed(self._store.listing(model_id)):
            runs[key.model_id] = _run_info(key.model_id, header["base_model"], header["shape"]["rank"], header["time"])
        for name, learner in list(self._backend.learners.items()):
            if model_id in (None, name):
                runs[name] = _run_info(name, self._model_name, learner.spec.rank, time.time())
        if model_id and not runs:
            raise MissingError(f"there is no training run {model_id}")
        return list(runs.values())

    def _checkpoint_info(self, key: CheckpointKey, header: Json) -> Json:
        expiry = self._store.expiry(key)
        return {
            "checkpoint_id": f"{key.kind}/{key.name}",
            "checkpoint_type": KINDS[key.kind],
            "tinker_path": key.path("tinker"),
            "path": key.path("xorl"),
            "time": timestamp(header["time"]),
            "expires_at": None if expiry is None else timestamp(expiry),
            "size_bytes": header["size_bytes"],
            "user_metadata": header["user_metadata"],
            "base_model": header["base_model"],
        }


def timestamp(seconds: float) -> str:
    """Format a Unix time in ISO 8601."""
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def page(name: str, items: list[Json], limit: int, offset: int) -> Json:
    """Return one page of a list under the key `name`, with the cursor that the SDK expects."""
    cursor = {"offset": offset, "limit": limit, "total_count": len(items)}
    return {name: items[offset : offset + limit], "cursor": cursor}


def _lora_info(rank: int) -> Json:
    return {"is_lora": rank > 0, "lora_rank": rank or None}


def _run_info(model_id: str, base_model: str, rank: int, last_request: float) -> Json:
    return {
        "training_run_id": model_id,
        "base_model": base_model,
        "model_owner": "local",
        "last_request_time": timestamp(last_request),
        **_lora_info(rank),
    }
