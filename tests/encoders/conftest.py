import os

import huggingface_hub.constants
import pytest

from rpl_jax.encoders.architectures import ENCODERS


@pytest.fixture
def restored_registry():
    """Unregister the encoders that a test registers."""
    original_names = set(ENCODERS)
    yield
    for name in ENCODERS.keys() - original_names:
        del ENCODERS[name]


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """An empty directory that `RPL_CACHE_DIR` points to."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RPL_CACHE_DIR", str(directory))
    return directory


@pytest.fixture
def hub_repository(tmp_path, monkeypatch):
    """The directory of `some/model` in an empty, offline Hugging Face cache."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    return repository


@pytest.fixture(scope="session")
def campplus_weights():
    """The path of the trained CAM++ checkpoint."""
    if not os.environ.get("RPL_TEST_CAMPPLUS"):
        pytest.skip("needs the trained CAM++ checkpoint: set RPL_TEST_CAMPPLUS")
    return os.environ["RPL_TEST_CAMPPLUS"]
