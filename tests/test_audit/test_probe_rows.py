"""The tiny model and the rows are built on first use, and leave the caller's random state alone."""

import subprocess
import sys

import pytest
import torch

from isograd.audit.offline.rows import probe_rows
from isograd.audit.offline.tiny_model import tiny_model

IMPORT_SCRIPT = """
import torch

parameters = []
torch.nn.modules.module.register_module_parameter_registration_hook(lambda _, name, __: parameters.append(name))
random_state = torch.get_rng_state()

import isograd.audit

assert not parameters, f"the import built a model: {parameters}"
assert torch.equal(torch.get_rng_state(), random_state), "the import changed the random state"
"""


@pytest.mark.slow
def test_the_import_builds_no_model_and_keeps_the_random_state():
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def rebuild():
    tiny_model.cache_clear()
    probe_rows.cache_clear()
    return probe_rows(), tiny_model("llama")


def test_the_first_use_neither_reads_nor_changes_the_random_state():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        first_rows, first_model = rebuild()
        torch.manual_seed(2)
        random_state = torch.get_rng_state()
        second_rows, second_model = rebuild()
        assert torch.equal(torch.get_rng_state(), random_state)
    assert first_rows == second_rows
    torch.testing.assert_close(first_model.state_dict(), second_model.state_dict(), rtol=0, atol=0)
