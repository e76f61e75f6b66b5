"""Tell the user, once for each data set, what its records hold that training does not use."""

from collections import Counter
from collections.abc import Collection

from isograd.core.errors import notify
from isograd.data.records.formats import Recognised
from isograd.data.records.keys import Use
from isograd.data.spelling import normal_name

_SHOWN_KEYS = 8
_COUNTED_KEYS = 1000  # bounds the memory for records whose keys are themselves data


class UnusedReport:
    """Collects the unused keys for one short notice, and counts the records' own notices so as to give each once."""

    def __init__(self, use: Use, used_elsewhere: Collection[str]) -> None:
        self._use, self._used_elsewhere = use, used_elsewhere
        self._records = 0
        self._keys: dict[str, None] = {}  # in order of appearance
        self._beside_text = False
        self._notices = Counter[str]()
        self._first_places: dict[str, str] = {}

    def add(self, place: str, record: Recognised) -> None:
        """Count the unused keys and the notices of one record."""
        self._records += 1
        keys = list(record.unused_inside)
        unused = [key for key in record.unused if normal_name(key) not in self._used_elsewhere]
        if unused and self._use != "prompt":  # a reward function may read any key of a prompt
            keys += unused
            self._beside_text |= record.format == "text"
        if len(self._keys) < _COUNTED_KEYS:
            self._keys.update(dict.fromkeys(keys))
        for notice in dict.fromkeys(record.notices):
            self._notices[notice] += 1
            self._first_places.setdefault(notice, place)

    def merge(self, later: "UnusedReport") -> None:
        """Add the counts of records that follow those counted so far."""
        self._records += later._records
        if len(self._keys) < _COUNTED_KEYS:
            self._keys |= later._keys
        self._beside_text |= later._beside_text
        self._notices += later._notices
        self._first_places = later._first_places | self._first_places

    def notify(self, name: str) -> None:
        """Give the collected notices, calling the data set `name`."""
        for notice, count in self._notices.items():
            notify(f"{name}: {count:,} of {self._records:,} records {notice} (first at {self._first_places[notice]})")
        if not self._keys:
            return
        keys = ", ".join(key[:80] for key in list(self._keys)[:_SHOWN_KEYS])
        if len(self._keys) > _SHOWN_KEYS:
            keys += f" and {len(self._keys) - _SHOWN_KEYS:,} more"
        if self._beside_text:
            fix = "Only text is trained on. If one holds a reply to it: --columns question=text answer=COLUMN"
        else:
            fix = "--columns KEY=COLUMN puts one to use"
        notify(f"{name}: unused keys: {keys}. {fix}")
