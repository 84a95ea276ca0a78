"""The file in which a local mesh leaves its cluster token."""

import tempfile

import pytest

from pdmesh.rpc import token_file


def test_a_token_file_counts_only_while_it_is_held_in_a_private_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with token_file.publish(7, "token") as path:
        assert (token_file.read(7), token_file.read(8)) == ("token", "")
    assert not path.exists()
    path.write_text("left by a process that was killed")
    assert token_file.read(7) == ""
    path.parent.chmod(0o755)
    with pytest.raises(PermissionError), token_file.publish(7, "token"):
        pass
