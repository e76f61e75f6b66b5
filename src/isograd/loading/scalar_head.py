"""A scalar head on the last hidden state: PPO's critic, or a reward model's score.

A reward model is stored as transformers and PEFT store a sequence classifier with one label.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from isograd.core.errors import require
from isograd.loading.pretrained import Pretrained, load_errors
from isograd.runs.layout import ADAPTER_CONFIG
from isograd.sequences.example import Example
from isograd.weight_formats.safetensors_files import update_json

SCORE = "score.weight"
VALUE_HEAD_FILE = "value_head.safetensors"


def new_head(source: Pretrained) -> nn.Linear:
    """A reward model's score, or else a critic. It is zero, unless the source holds one from an earlier stage."""
    head = nn.Linear(source.config().get_text_config().hidden_size, 1, bias=not source.as_scorer)
    for weight in head.parameters():
        nn.init.zeros_(weight)
    if source.as_scorer and (score := source.score_weight()) is not None:
        require(len(score) == 1, f"{source.name} is a classifier with {len(score)} labels, and a reward model has one")
        head.load_state_dict({"weight": score})
    elif not source.as_scorer and Path(source.name, VALUE_HEAD_FILE).is_file():
        with load_errors("the value head", source.name, f"To start from a new one, remove {VALUE_HEAD_FILE}"):
            head.load_state_dict(load_file(Path(source.name, VALUE_HEAD_FILE)))
    return head


def at_scored_token(example: Example, config: Any) -> Example:
    """Only the position where transformers reads a classifier's score: the last token that is not the padding token."""
    (positions,) = np.nonzero(example.input_ids != getattr(config, "pad_token_id", None))
    last = positions[-1:] if len(positions) else np.zeros(1, np.int64)
    return replace(example, positions=last, targets=example.input_ids[last])


def add_score_to_adapter(folder: Path, score: Tensor) -> None:
    """Make a saved adapter one that PEFT loads onto a sequence classifier."""
    file = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}  # they map the file
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    saved_whole = config.get("modules_to_save") or []
    changes: dict[str, Any] = {"task_type": "SEQ_CLS", "modules_to_save": [*saved_whole, "score"]}
    if isinstance(token_rows := config.get("trainable_token_indices"), dict):
        # A classifier lacks the head for tokens, which is the one layer at the model's top level.
        changes["trainable_token_indices"] = {name: ids for name, ids in token_rows.items() if "." in name}
        of_head = tuple(f"base_model.model.{name}." for name in token_rows if "." not in name)
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(of_head)}
    save_file(tensors | {f"base_model.model.{SCORE}": score}, file, {"format": "pt"})
    update_json(folder / ADAPTER_CONFIG, **changes)


def declare_classifier(folder: Path, config: Any) -> None:
    """Make the config of a saved model say that it is one, if its family has such a class."""
    labels: dict[str, Any] = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    if name := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type):
        labels["architectures"] = [name]
    update_json(folder / "config.json", **labels)


def freeze_unused_head(stock: Any) -> None:
    """A reward model predicts no token, so a head that is not tied to the embeddings needs no gradient."""
    head = stock.get_output_embeddings()
    if head.weight is not stock.get_input_embeddings().weight:
        head.requires_grad_(False)
