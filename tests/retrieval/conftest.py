import pytest
from retrieval_cases import QUICK, make_collection

from saltus.adapt import train_retriever


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def beir_folder(tmp_path_factory):
    return make_collection(tmp_path_factory.mktemp("animals"))


@pytest.fixture(scope="session")
def retriever_run(beir_folder, tmp_path_factory):
    changes = QUICK | {"data.folder": beir_folder, "train.updates": 80}
    return train_retriever("csplade", changes, out=tmp_path_factory.mktemp("retriever")).parent
