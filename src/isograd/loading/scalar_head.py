"""Load and store a scalar head on the last hidden state: PPO's value head, or a reward model's score.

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
    """Return a reward model's score, or else a value head. It starts at zero unless the source holds a trained one."""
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
    """Return the example with only the position that a classifier scores: its last token that is not padding."""
    (positions,) = np.nonzero(example.input_ids != getattr(config, "pad_token_id", None))
    last = positions[-1:] if len(positions) else np.zeros(1, np.int64)
    return replace(example, positions=last, targets=example.input_ids[last])


def add_score_to_adapter(folder: Path, score: Tensor) -> None:
    """Add a score to a saved adapter, so that PEFT loads it onto a sequence classifier."""
    file = folder / "adapter_model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}  # the file is memory-mapped
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    saved_whole = config.get("modules_to_save") or []
    changes: dict[str, Any] = {"task_type": "SEQ_CLS", "modules_to_save": [*saved_whole, "score"]}
    token_rows = config.get("trainable_token_indices")
    if isinstance(token_rows, dict):
        # A classifier has no language-model head. That is the only layer whose name has no dot.
        changes["trainable_token_indices"] = {name: ids for name, ids in token_rows.items() if "." in name}
        head_prefixes = tuple(f"base_model.model.{name}." for name in token_rows if "." not in name)
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(head_prefixes)}
    save_file(tensors | {f"base_model.model.{SCORE}": score}, file, {"format": "pt"})
    update_json(folder / ADAPTER_CONFIG, **changes)


def declare_classifier(folder: Path, config: Any) -> None:
    """Change a saved model's config to that of a sequence classifier, naming its class if the family has one."""
    labels: dict[str, Any] = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    if name := MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type):
        labels["architectures"] = [name]
    update_json(folder / "config.json", **labels)


def freeze_unused_head(stock: Any) -> None:
    """Freeze the language-model head unless it is tied to the embeddings, since a reward model predicts no tokens."""
    head = stock.get_output_embeddings()
    if head.weight is not stock.get_input_embeddings().weight:
        head.requires_grad_(False)
