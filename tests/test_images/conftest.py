from functools import cache

import pytest
import seeing


@pytest.fixture(scope="session")
def seer_of(tmp_path_factory):
    return cache(lambda family: seeing.Seer(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def seer(request, seer_of, cli):
    """The model of a family, by default Qwen3-VL, as that of `cli`. The workspace has three images."""
    chosen = seer_of(getattr(request, "param", "qwen3_vl"))
    cli.model = chosen.folder
    seeing.draw(cli.path)
    return chosen
