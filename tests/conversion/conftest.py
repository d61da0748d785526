import pytest


@pytest.fixture
def working_directory(tmp_path, monkeypatch, preloaded):
    monkeypatch.chdir(tmp_path)
