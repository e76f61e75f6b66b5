"""Write an export's config and tokenizer files in the same form as those of its source.

transformers saves both in its newest form, which older releases and other programs misread or cannot open. So an export
gets the source's files, with only those entries changed that training has changed. Each file is then read back. If it
does not give exactly the same config or tokenizer, the file that transformers saves is used instead.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers.utils import CONFIG_NAME, cached_file

from isograd.loading.pretrained import Pretrained
from isograd.runs.hub_names import split_revision

Json = dict[str, Any]
TOKENIZER_FILES = (
    *("*tokeniz*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template.*", "additional_chat_templates"),
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")  # the key since transformers 4.56, and the key before that
# These keys say how a file was saved or loaded, and not what it describes.
_INCIDENTAL = {"transformers_version", "_name_or_path", "_from_model_config", "_commit_hash", "auto_map", *_DTYPE_KEYS}
_TOKENIZER_SETTINGS = (
    *("special_tokens_map", "model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces"),
    *("split_special_tokens", "chat_template", "response_template"),
)


def keep_config_form(file: Path, original: Path, kind: Any) -> None:
    """Rewrite a config that transformers has saved, as `original` plus what differs. `kind` is the config's class."""

    def meaning(stored: Json) -> Json:
        return _without_incidental(kind.from_dict(deepcopy(stored)).to_dict())

    written = _read(file)
    try:
        content = original.read_bytes()
        stored = json.loads(content)
        patched = _patched(stored, meaning(stored), meaning(written))
        patched = _with_dtype_of(written, patched)
        loads_the_same = stored.get("model_type") == written.get("model_type") and meaning(patched) == meaning(written)
    except Exception:  # the original is gone or is another model's, and each config class raises its own errors
        return
    if loads_the_same and patched == stored:
        file.write_bytes(content)
    elif loads_the_same:
        _write(file, patched)


def _without_incidental(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    return {key: _without_incidental(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _patched(stored: Json, before: Json, after: Json) -> Json:
    """Return a copy of the file content `stored`, which loads as `before`, changed so that it loads as `after`."""
    patched = {key: value for key, value in stored.items() if key in after or key not in before}
    for key, value in after.items():
        if key in before and value == before[key]:
            continue
        if key == "rope_parameters" and key not in stored and "rope_theta" in (value or ()):  # keep the older keys
            scaling = {name: x for name, x in value.items() if name != "rope_theta"}
            is_scaled = scaling.get("rope_type") != "default"
            patched |= {"rope_theta": value["rope_theta"], "rope_scaling": scaling if is_scaled else None}
        elif all(isinstance(part, dict) for part in (stored.get(key), before.get(key), value)):
            patched[key] = _patched(stored[key], before[key], value)
        else:
            patched[key] = json.loads(json.dumps(value))
    return patched


def _with_dtype_of(written: Json, config: Json, is_sub_config: bool = False) -> Json:
    """Return `config` with the dtype of `written`, under whichever key it and each of its sub-configs uses."""
    if not written.get("dtype"):
        return config
    dtype_keys = [key for key in _DTYPE_KEYS if key in config]
    if not dtype_keys and not is_sub_config:
        dtype_keys = ["torch_dtype"]
    sub_configs = {}
    for key, part in config.items():
        if isinstance(part, dict) and isinstance(written.get(key), dict):
            sub_configs[key] = _with_dtype_of({"dtype": written["dtype"]} | written[key], part, is_sub_config=True)
    return config | sub_configs | dict.fromkeys(dtype_keys, written["dtype"])


def save_tokenizer_files(tokenizer: Any, origins: Iterable[str], folder: Path, remote_code: bool) -> None:
    """Save a tokenizer in the form of the first of the `origins` whose files can be changed to give it."""
    for origin in dict.fromkeys(filter(None, origins)):
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch)
            if (folder / CONFIG_NAME).exists():  # the model's config helps to decide the tokenizer's class
                shutil.copyfile(folder / CONFIG_NAME, draft / CONFIG_NAME)
            try:
                loads_the_same = _write_from_origin(tokenizer, Pretrained(origin, remote_code), draft)
            except (OSError, ValueError):
                continue
            if loads_the_same:
                _copy_tokenizer_files(draft, folder)
                return
    tokenizer.save_pretrained(folder)


def _write_from_origin(tokenizer: Any, origin: Pretrained, draft: Path) -> bool:
    """Write the origin's files to `draft`, changed to fit, and return whether they load as `tokenizer`."""

    def load() -> Any:
        return Pretrained(str(draft), origin.remote_code).tokenizer()

    origin_folder = Path(origin.name)
    if not origin_folder.is_dir():  # it names a model on the Hub
        repository, revision = split_revision(origin.name)
        origin_folder = Path(
            cached_file(repository, _TOKENIZER_CONFIG, revision=revision, local_files_only=True)
        ).parent
    _copy_tokenizer_files(origin_folder, draft)
    file = draft / _TOKENIZER_CONFIG
    config = _read(file) if file.exists() else {}
    if not (draft / CONFIG_NAME).exists() and "tokenizer_class" not in config:
        config["tokenizer_class"] = type(tokenizer).__name__
        _write(file, config)
    stored = load()
    before, wanted = _tokenizer_state(stored), _tokenizer_state(tokenizer)
    changed = {name: value for name, value in wanted.items() if value != before[name]}
    if not changed:
        return True
    if "class" in changed or not stored.get_vocab().items() <= tokenizer.get_vocab().items():
        return False

    if changed.keys() & {"tokens", "special_tokens_map"}:
        config = _with_tokens_of(tokenizer, config, draft)
    if "chat_template" in changed:
        config = _with_template_of(tokenizer, config, draft)
    plain_settings = changed.keys() - {"tokens", "special_tokens_map", "chat_template"}
    _write(file, config | {name: changed[name] for name in sorted(plain_settings)})
    return _tokenizer_state(load()) == wanted


def _copy_tokenizer_files(origin: Path, folder: Path) -> None:
    for path in origin.iterdir():
        if any(map(path.match, TOKENIZER_FILES)) and not path.name.startswith("."):
            if path.is_file():
                shutil.copyfile(path, folder / path.name)
            elif path.name == "additional_chat_templates":
                shutil.copytree(path, folder / path.name, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _tokenizer_state(tokenizer: Any) -> Json:
    """Return everything that decides how a tokenizer behaves."""
    if hasattr(tokenizer, "backend_tokenizer"):
        backend = deepcopy(tokenizer.backend_tokenizer)
        backend.no_padding()  # every call of the tokenizer sets padding and truncation again
        backend.no_truncation()
        tokens = backend.to_str()
    else:
        tokens = repr((sorted(tokenizer.get_vocab().items()), tokenizer.added_tokens_decoder))
    settings = {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}
    return settings | {"class": type(tokenizer).__name__, "tokens": tokens}


def _with_tokens_of(tokenizer: Any, config: Json, draft: Path) -> Json:
    """Update each file that lists the added or special tokens, and return the tokenizer's updated config."""
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer.backend_tokenizer.save(str(draft / "tokenizer.json"))
    special = dict(tokenizer.special_tokens_map)
    has_newer_key = isinstance(config.get("extra_special_tokens"), list)
    extra_key = "extra_special_tokens" if has_newer_key else "additional_special_tokens"
    special[extra_key] = list(map(str, tokenizer.extra_special_tokens))
    if (draft / "special_tokens_map.json").exists():
        _write(draft / "special_tokens_map.json", special)
    if (draft / "added_tokens.json").exists():
        _write(draft / "added_tokens.json", tokenizer.get_added_vocab())
    added = {str(index): token.__getstate__() for index, token in tokenizer.added_tokens_decoder.items()}
    return config | special | {"added_tokens_decoder": added}


def _with_template_of(tokenizer: Any, config: Json, draft: Path) -> Json:
    """Put the chat template wherever the source keeps its own, and return the tokenizer's updated config."""
    files = list(draft.glob("chat_template.*"))  # a processor's chat_template.json gives way to the Jinja file
    for file in files:
        file.unlink()
    shutil.rmtree(draft / "additional_chat_templates", ignore_errors=True)
    if files or "chat_template" not in config:
        tokenizer.save_chat_templates(str(draft), {}, None, save_jinja_files=True)
    if "chat_template" not in config:
        return config
    in_config, _ = tokenizer.save_chat_templates(str(draft), {"chat_template": None}, None, save_jinja_files=False)
    return config | in_config


def _read(file: Path) -> Json:
    return json.loads(file.read_bytes())


def _write(file: Path, content: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
