"""Expand the entries of --data, which name files, folders, patterns and Hub data sets, into sources to read."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from isograd.config.mistakes import without_compression
from isograd.core.errors import InputError, notify, require
from isograd.data.read.in_memory import InMemory
from isograd.data.rules import DataRules
from isograd.runs.layout import EXPORTS, LOGS, MANIFEST, OTHER_FOLDERS, VLLM_LOG, VOCABULARY

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv")
_PLAIN_TEXT = ".txt"
# These names and extensions mark files that are not data: documentation, code, settings, checksums and pictures.
_NOTE_WORD = r"(readme|licen[cs]e|notice|copying|requirements)"
_NOTES = re.compile(rf"{_NOTE_WORD}([._-](en|zh|mit|apache|bsd|gpl|lesser|dev))?")
_FORMAT_1_NOTES = re.compile(rf"{_NOTE_WORD}\b.*")  # what a stored run of format 1 skips when it resumes
_OTHER_NAMES = re.compile(
    r"(notes?|changelog|citation|authors|todo|makefile|(md5|sha\d+|check)sums?|_success|_metadata)", re.IGNORECASE
)
_OTHER_SUFFIXES = (
    *(".md", ".rst", ".pdf", ".bib", ".cff", ".py", ".pyc", ".ipynb", ".sh", ".jinja", ".yaml", ".yml", ".toml"),
    *(".cfg", ".ini", ".lock", ".log", ".md5", ".sha1", ".sha256", ".crc", ".png", ".jpg", ".jpeg", ".gif", ".svg"),
    *(".webp", ".bmp", ".tif", ".tiff"),
)
# `datasets` saves these files beside its data.
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HELD_OUT_WORDS = {"test", "val", "valid", "validation", "eval", "dev"}
_HUB_ENTRY = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<subset>[^:]*))?(?::(?P<split>.+))?")


class HubSet(NamedTuple):
    """Names one split of a data set on the Hugging Face Hub."""

    name: str
    subset: str | None
    split: str


DataSource = str | HubSet | InMemory


def suffix_of(path: str) -> str:
    """Return a file's extension in lower case, not counting that of a compression."""
    return Path(without_compression(path.lower())).suffix


def on_hub(entry: str) -> bool:
    """Return whether an entry of --data has the form OWNER/NAME[:SUBSET[:SPLIT]], and does not look like a path."""
    match = _HUB_ENTRY.fullmatch(entry)
    if not match:
        return False
    owner = entry.partition("/")[0]
    return suffix_of(match["name"]) not in (*_SUFFIXES, _PLAIN_TEXT) and not os.path.exists(owner)


def is_pipe(source: DataSource) -> bool:
    """Return whether a source can be read only once."""
    return isinstance(source, str) and not os.path.isfile(source)


def looks_like_data(path: str) -> bool:
    """Return whether a file's name has a data extension, compressed or not, and is not a name such as README."""
    return not {*_SUFFIXES, _PLAIN_TEXT}.isdisjoint(Path(path.lower()).suffixes) and not _is_not_data(path)


def expand(
    entries: Sequence[str],
    default_split: str,
    in_memory: Mapping[str, InMemory] | None = None,
    rules: DataRules | None = None,
) -> list[DataSource]:
    """Return the sources that the entries of --data stand for, in order."""
    rules = rules or DataRules()
    sources: list[DataSource] = []
    for entry in map(os.path.expanduser, entries):
        if in_memory and entry in in_memory:
            sources.append(in_memory[entry])
        elif os.path.exists(entry):
            sources.extend(_files_at(entry, rules))
        elif on_hub(entry):
            name, subset, split = _HUB_ENTRY.findall(entry)[0]
            sources.append(HubSet(name, subset or None, split or default_split))
        else:
            sources.extend(_files_matching(entry, rules))
    return sources


def _files_matching(pattern: str, rules: DataRules) -> list[str]:
    matches = sorted(glob.glob(pattern, recursive=True))
    require(matches, f"cannot read {pattern}: no file has that name or matches it. Check the path")
    files = [file for match in matches for file in _files_at(match, rules)]
    files = list(dict.fromkeys(files))  # a pattern may match both a folder and its files
    data = [file for file in files if not _is_not_data(file)]
    if not data or not rules.repairs:
        return files
    _notify_of_skipped(pattern, files, data)
    return data


def _notify_of_skipped(entry: str, files: Sequence[str], data: Sequence[str]) -> None:
    if skipped := sorted(set(files).difference(data)):
        notify(f"{entry}: skipping {len(skipped)} of its {len(files)} files, such as {skipped[0]}, by their names")


def _is_not_data(path: str) -> bool:
    """Return whether a file's name shows that it holds no records."""
    name = Path(path).name
    if suffix_of(name) in _OTHER_SUFFIXES or name in _METADATA_FILES:
        return True
    return any(names.fullmatch(_stem(name)) for names in (_NOTES, _OTHER_NAMES))


def _stem(path: str) -> str:
    """Return a file's name without .txt and any compression. Another extension stays, since it may mark it as data."""
    return without_compression(Path(path).name.lower()).removesuffix(_PLAIN_TEXT)


def _files_at(path: str, rules: DataRules) -> list[str]:
    """List a folder's data files, or a file alone. Reject a folder with other files that may hold records."""
    if not os.path.isdir(path):
        return [path]
    entries = _without_runs(path, sorted(glob.glob("**", root_dir=path, recursive=True)))  # without hidden files
    names = [name for name in entries if Path(path, name).is_file() and Path(name).name not in _METADATA_FILES]
    readable = [name for name in names if rules.repairs or not _has_newer_compression(name)]
    data = [name for name in readable if suffix_of(name) in _SUFFIXES]
    if not data:
        notes = _NOTES if rules.repairs else _FORMAT_1_NOTES
        data = [name for name in readable if suffix_of(name) == _PLAIN_TEXT and not notes.fullmatch(_stem(name))]
    require(data, f"{path} holds no data file: none ends in {', '.join(_SUFFIXES)} or .txt, compressed or not")
    others = sorted(set(entries).difference(data))
    if unread := [name for name in others if _may_hide_records(os.path.join(path, name))]:
        first = data[0]
        ending = first[first.lower().rindex(suffix_of(first)) :]  # as it is spelt, and with any compression
        rules.refuse(
            f"{path} has files that may hold records and would not be read: {len(unread):,}, such as {unread[0]}. A "
            f"folder's data must end in {', '.join(_SUFFIXES)}, compressed or not. Convert or move the others, or "
            f"name the files to read with a pattern: --data '{os.path.join(path, '**', '*' + ending)}'"
        )
    _notify_of_skipped(path, names, data)
    _check_one_split(path, data)
    return [os.path.join(path, name) for name in data]


def _has_newer_compression(name: str) -> bool:
    """Return whether a file is compressed in a way that a stored run of format 1 skipped: any but gzip."""
    return without_compression(name.lower()) != name.lower().removesuffix(".gz")


def _may_hide_records(path: str) -> bool:
    """Return whether a skipped entry of a folder may hold records, as a broken link or an unreadable folder may."""
    if os.path.isdir(path):
        return not os.access(path, os.R_OK | os.X_OK)
    is_empty = os.path.isfile(path) and not os.path.getsize(path)
    return not (is_empty or _is_not_data(path))


def _without_runs(folder: str, names: list[str]) -> list[str]:
    """Leave out what runs wrote inside a data folder. Otherwise their data would change and they could not resume."""
    runs = [Path(file).parent for file in glob.glob(f"**/{MANIFEST}", root_dir=folder, recursive=True)]
    written = {run / entry for run in runs for entry in (*LOGS, *EXPORTS, *OTHER_FOLDERS, VLLM_LOG, VOCABULARY)}
    return [name for name in names if written.isdisjoint((Path(name), *Path(name).parents))]


def _check_one_split(folder: str, names: Sequence[str]) -> None:
    training, held_out = [], []
    for name in names:
        words = set(re.findall("[a-z]+", name.lower()))
        if words & _HELD_OUT_WORDS:
            held_out.append(name)
        elif "train" in words:
            training.append(name)
    if training and held_out:
        raise InputError(
            f"{folder} holds both {training[0]} and {held_out[0]}. Name the files of one split, or a pattern for them"
        )
