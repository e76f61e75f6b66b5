"""Write the files that are generated from the source. Run this after changing an option or a public docstring."""

from pathlib import Path

from tools.api_page import api_page
from tools.flags_page import flags_page
from tools.keywords_stub import keywords_stub

ROOT = Path(__file__).parents[1]
GENERATED = {
    "docs/flags.md": flags_page,
    "docs/api.md": api_page,
    "src/isograd/api/keywords.pyi": keywords_stub,
}

if __name__ == "__main__":
    for path, text_of in GENERATED.items():
        (ROOT / path).write_text(text_of(), encoding="utf-8")
