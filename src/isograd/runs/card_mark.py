"""Tell a model card that isograd wrote from one that the user has written or edited, which is theirs to keep."""

import hashlib
from pathlib import Path

_MARK = b"<!-- isograd replaces this card only while it is unedited: "
_IN_PEFTS_CARD = b"### Framework versions"  # an earlier release's adapter has PEFT's blank form


def marked(card: bytes) -> bytes:
    """Return a card with a last line that holds its checksum."""
    return card + _MARK + hashlib.sha256(card).hexdigest()[:16].encode() + b" -->\n"


def is_users_card(file: Path) -> bool:
    """Return whether a card exists, and is not as a run left it."""
    if not file.is_file():
        return False
    text = file.read_bytes()
    return text != marked(text.partition(_MARK)[0]) if _MARK in text else _IN_PEFTS_CARD not in text
