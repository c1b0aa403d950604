import tarfile
from functools import cache
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def saved_by(tmp_path_factory):
    """The folder of files that a version wrote. tools/save_versions.py makes the archives."""

    @cache
    def unpack(version):
        folder = tmp_path_factory.mktemp(version)
        with tarfile.open(Path(__file__).with_name(f"{version}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        return folder

    return unpack
