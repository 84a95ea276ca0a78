"""Which errors are put down to a full disk."""

import tempfile

import pytest
from torch.distributed import FileStore

from pdmesh.errors import ExitError
from pdmesh.runtime.disk import explaining_full_disk


def test_a_rendezvous_without_room_gets_one_line(tmp_path):
    (tmp_path / "store").symlink_to("/dev/full")
    line = r"^can't write .*: No space left on device$"
    with pytest.raises(ExitError, match=line), explaining_full_disk():
        FileStore(str(tmp_path / "store"))


def test_having_no_temporary_folder_names_the_variable(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: [str(tmp_path / "gone")])
    with pytest.raises(ExitError, match="set TMPDIR"), explaining_full_disk():
        tempfile.mkdtemp()


def test_other_errors_pass(tmp_path):
    with pytest.raises(FileNotFoundError), explaining_full_disk():
        (tmp_path / "gone").read_text()
