"""List the keys by which a record's format is recognised."""

from itertools import product
from typing import Literal

from isograd.images.messages import IMAGES
from isograd.templates.template import REASONING_KEYS

Use = Literal["supervised", "labelled", "preference", "prompt"]

CHAT_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("instruction", "question", "problem")
ANSWER_KEYS = ("output", "response", "solution", "answer")
# The text of these keys follows the question. In a pair that has no question, it is the question.
CONTEXT_KEYS = ("input", "context")
PAIR_KEYS = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),  # LlamaFactory
    ("preferred_output", "non_preferred_output"),  # OpenAI
)
_PAIR_PROMPT_KEYS = ("prompt", *CHAT_KEYS, *QUESTION_KEYS, "query", *CONTEXT_KEYS)
IMAGE_KEYS = ("images", "image")
# Beside input_ids, these mark the tokens to score.
MASK_KEYS = ("completion_mask", "assistant_masks", "assistant_tokens_mask", "loss_mask")
# TRL and LlamaFactory keep KTO's verdict on a reply under these keys.
VERDICT_KEYS = ("label", "kto_tag")
# isograd itself knows these keys of a message. Any other key goes to the chat template as it is.
MESSAGE_KEYS = frozenset(
    ("role", "content", "tool_calls", "name", "weight", "tool_call_id", "id", "type", IMAGES, *REASONING_KEYS)
)

# A format is the keys that it needs: first the key of its prompt, if it has one, and then the keys of its replies.
# Of several formats that fit a record, the first wins.
_WITH_REPLY: list[tuple[str, ...]] = [
    ("input_ids",),
    *((key,) for key in CHAT_KEYS),
    ("prompt", "completion"),
    ("prompt", "response"),
    *product(QUESTION_KEYS, ANSWER_KEYS),
]
FORMATS: dict[Use, list[tuple[str, ...]]] = {
    "supervised": [*_WITH_REPLY, ("text",)],
    "labelled": _WITH_REPLY,
    "preference": [*((key, *sides) for sides, key in product(PAIR_KEYS, _PAIR_PROMPT_KEYS)), *PAIR_KEYS],
    "prompt": [(key,) for key in ("prompt", *CHAT_KEYS, "input_ids", *QUESTION_KEYS)],
}

_OPTIONAL_KEYS = (
    *("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs", *IMAGE_KEYS),
    *("labels", "attention_mask", *MASK_KEYS),
    *("weight", "group_id", "margin", *VERDICT_KEYS),
    *("ground_truth", "reward_model", "extra_info", "data_source", "environment"),  # for rewards and environments
)
# --columns can map any of these keys.
KEYS = sorted({key for formats in FORMATS.values() for keys in formats for key in keys}.union(_OPTIONAL_KEYS))
