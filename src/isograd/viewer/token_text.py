"""Turn the ids of a logged sequence into text: each scored token alone, and the context between them in stretches."""

from itertools import groupby
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from isograd.runs.calls import compact_calls, whole_calls
from isograd.runs.layout import VOCABULARY
from isograd.runs.logs import Row

_FILES = (VOCABULARY, "model/tokenizer.json")  # a run of an earlier release has only the second


class _Speller:
    """Spells a sequence token by token. Of the tokens that make up one character, the last gets it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(skip_special_tokens=False)

    def spell(self, ids: list[int]) -> list[str]:
        """Return the text that each of the next tokens adds."""
        texts: list[str] = []
        for key, run in groupby(ids, lambda token: min(token, 0)):
            if key < 0:  # the placeholders of an image, which are only ever context
                texts.append(f"[{len(list(run))} tokens of an image]")
            else:
                texts += [self._next(token) if self._tokenizer else f" {token}" for token in run]
        return texts

    def _next(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # a stray byte has changed the text before it. The library raises no narrower kind
            self._stream = DecodeStream(skip_special_tokens=False)
            return self._tokenizer.decode([token], skip_special_tokens=False)


class TokenText:
    """Spells ids with a run's own tokenizer or, if it has none that can be read, as numbers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loaded: tuple[object, Any] = None, None

    def of(self, sequence: Row, episode: Row) -> Row:
        """Return a row's `stretches`, and the `values` of its scored tokens with those of the episode's sampler.

        A stretch that has `kept` does not go on from the one before, but from that many of its tokens.
        """
        spelt, stretches, length = _Speller(self._tokenizer()).spell, [], 0
        for call in compact_calls(whole_calls(sequence["calls"])):
            kept, new = call.get("kept", 0), call["new_ids" if "kept" in call else "prompt_ids"]
            stretch = {"context": "".join(spelt(new)), "scored": spelt(call["completion_ids"])}
            stretches.append(stretch | ({"kept": kept} if kept < length else {}))
            length = kept + len(new) + len(call["completion_ids"])

        drawn = [logprob for call in episode.get("calls", ()) for logprob in call.get("logprobs", ())]
        values = {} if sequence is episode else {key: x for key, x in sequence.items() if isinstance(x, list)}
        values.pop("calls", None)
        return {"stretches": stretches, "values": values | ({"sampler_logprobs": drawn} if drawn else {})}

    @property
    def has_tokenizer(self) -> bool:
        """Return whether ids are spelt as text."""
        return self._tokenizer() is not None

    def _tokenizer(self) -> Any:
        for path in (self._folder / name for name in _FILES):
            try:
                version = path, path.stat().st_mtime_ns
                if path.resolve().is_relative_to(self._folder) and self._loaded[0] != version:
                    self._loaded = version, Tokenizer.from_file(str(path))
            except Exception:  # the library raises no narrower kind
                continue
            return self._loaded[1]
        return None
