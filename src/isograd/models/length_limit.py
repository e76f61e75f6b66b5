"""Read the longest sequence that a model accepts from its configuration."""

from typing import Any


def length_limit(config: Any) -> int | None:
    """Return the most tokens that a text model's configuration allows, or None if it states no limit.

    YaRN and linear scaling stretch the positions by a factor. Some configurations raise `max_position_embeddings` to
    match, and others leave it at the trained length.
    """
    stated = getattr(config, "max_position_embeddings", None) or 0
    if stated <= 0:  # XLNet writes no limit as -1
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    if by_layer_type:  # Gemma 3 scales some layers linearly, and states the stretched length
        return max(stated, *(_stretched(parameters, trained=0) for parameters in by_layer_type))
    return max(stated, _stretched(rope, trained=stated))


def _stretched(rope: dict[str, Any], trained: int) -> int:
    """Return the length that YaRN or linear scaling stretches to, or 0 for any other kind of rotary embedding."""
    if rope.get("rope_type") not in ("yarn", "linear"):
        return 0
    original = rope.get("original_max_position_embeddings") or trained
    return int((rope.get("factor") or 1) * original)
