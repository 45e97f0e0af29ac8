import pytest

from tests.support.s3 import bucket, s3_server

__all__ = ["bucket", "s3_server"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "app").mkdir()
    monkeypatch.chdir(folder)
    return folder
