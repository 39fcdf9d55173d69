import torch

from distlog.integrations.process import setup


def test_a_folder_that_an_uninstall_left_does_not_hide_a_version(tmp_path, monkeypatch):
    (tmp_path / "torch-2.0.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert setup.versions()["torch"] == torch.__version__
