"""Answers about models and checkpoints, in the clients' words. None of them waits for the model's thread."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from isograd.server.service import Service
from isograd.server.store import KINDS, Key, MissingError, read_header


def timestamp(seconds: float | None = None) -> str:
    return (datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)).isoformat()


def _lora(rank: int) -> dict[str, Any]:
    return {"is_lora": rank > 0, "lora_rank": rank or None}


def model_info(service: Service, model_id: str) -> dict[str, Any]:
    name = service.config.model
    tokenizer = str(Path(name).resolve()) if Path(name).exists() else name
    rank = service.backend.learner(model_id).shape.rank
    return {
        "model_id": model_id,
        "model_name": name,
        "model_data": {"model_name": name, "tokenizer_id": tokenizer},
        **_lora(rank),
    }


def weights_info(service: Service, path: str) -> dict[str, Any]:
    header = read_header(service.store.file(Key.of(path)))
    return {"base_model": header["base_model"], **_lora(header["shape"]["rank"])}


def checkpoints(service: Service, model_id: str | None) -> list[dict[str, Any]]:
    return [
        {
            "checkpoint_id": f"{key.kind}/{key.name}",
            "checkpoint_type": KINDS[key.kind],
            "tinker_path": key.path("tinker"),
            "path": key.path("xorl"),
            "time": timestamp(header["time"]),
            "expires_at": (expiry := service.store.expiry(key)) and timestamp(expiry),
            **{name: header[name] for name in ("size_bytes", "user_metadata", "base_model")},
        }
        for key, header in service.store.listing(model_id)
    ]


def training_runs(service: Service, model_id: str | None = None) -> list[dict[str, Any]]:
    """Those in memory, and those that left a checkpoint."""
    runs = {key.model_id: header for key, header in reversed(service.store.listing(model_id))}
    for name, learner in list(service.backend.learners.items()):
        if model_id in (None, name):
            runs[name] = learner.header() | {"base_model": service.config.model, "time": None}
    if model_id and not runs:
        raise MissingError(f"there is no training run {model_id}")
    return [
        {
            "training_run_id": name,
            "base_model": header["base_model"],
            "model_owner": "local",
            "last_request_time": timestamp(header["time"]),
            **_lora(header["shape"]["rank"]),
        }
        for name, header in runs.items()
    ]


def page(name: str, items: list[dict[str, Any]], limit: int, offset: int) -> dict[str, Any]:
    return {
        name: items[offset : offset + limit],
        "cursor": {"offset": offset, "limit": limit, "total_count": len(items)},
    }
