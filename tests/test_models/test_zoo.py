"""A family of each kind passes the zoo's checks. `make zoo` runs the others."""

import pytest

from checks.zoo import table
from checks.zoo.checks import Findings, examine
from checks.zoo.families import POPULAR

# A configuration, and whether it has experts.
KINDS = {
    "gemma3": False,  # a wrapper that its checkpoint names otherwise than its class does
    "qwen3_5_moe": True,  # a hybrid mixture in a wrapper
    "gpt_oss": True,  # attention sinks, and transposed experts
    "deepseek_v3": True,  # latent attention, and shared experts that have the names of the routed ones
    "nemotron_h": True,  # Mamba layers
    "phimoe": True,  # a router that is a linear layer
}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_family(name, tmp_path):
    findings = examine(name, tmp_path)
    assert not findings.faults
    assert findings.errors.keys() == {"sampling", "gradient", "merge", "lora"}
    assert findings.has_experts == KINDS[name]


def test_the_manual_lists_the_popular_families(tmp_path, monkeypatch):
    manual = table.PAGE.read_text()
    assert len(set(POPULAR)) == 68 and all(f"| `{name}` |" in manual for name in POPULAR)

    monkeypatch.setattr(table, "PAGE", tmp_path / "models.md")
    table.PAGE.write_text(manual)
    table.write_page([Findings("new", lacks={"fused_head": "why"}, faults={"export": "lost"})])
    written = table.PAGE.read_text()
    assert "| `new` | fused head |  |  | export |" in written and "| `llama` |" not in written
    assert written.startswith(manual.partition("<!-- zoo -->")[0])
