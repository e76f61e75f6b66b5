"""Make a teacher or a reference model read and predict the same token ids as the model that is trained."""

from dataclasses import replace

from isograd.core.errors import InputError, require
from isograd.loading.pretrained import Pretrained


def with_vocabulary_of(student: Pretrained, other: Pretrained, role: str = "teacher") -> Pretrained:
    """Return `other` with as many embedding rows as the student. Raise an error if its ids mean other tokens.

    Within a family, models often share a tokenizer and pad their embeddings to different sizes.
    """
    our_size, their_size = (model.config().get_text_config().vocab_size for model in (student, other))
    fix = f"The two are compared token by token: choose a {role} with the model's tokenizer"
    sizes = f"the {role} {other.name} has a vocabulary of {their_size} tokens, the model {our_size}"
    try:
        ours, theirs = _tokens_by_id(student), _tokens_by_id(other)
    except InputError:
        require(our_size == their_size, f"{sizes}. If only padding differs, put a tokenizer beside each. {fix}")
        return other
    for token_id in sorted(ours.keys() & theirs.keys()):
        if ours[token_id] != theirs[token_id]:
            raise InputError(
                f"the {role} {other.name} has another vocabulary: its token {token_id} is {theirs[token_id]!r}, "
                f"the model's {ours[token_id]!r}. {fix}"
            )
    if our_size == their_size:
        return other
    extra_rows = range(min(our_size, their_size), max(our_size, their_size))
    only_padding_differs = not any(token_id in extra_rows for token_id in ours.keys() | theirs.keys())
    require(only_padding_differs, f"{sizes}, and the difference is not just padding. {fix}")
    return replace(other.merged(), embedding_rows=our_size)


def _tokens_by_id(model: Pretrained) -> dict[int, str]:
    return {token_id: token for token, token_id in model.tokenizer().get_vocab().items()}
