"""Clearing away the folder that a job could write to."""

from mlsched_workers.supervisor.folder import remove_control


def test_all_files_go_but_no_link_is_followed(tmp_path):
    control, other = tmp_path / "control", tmp_path / "other"
    for folder in (control, other):
        folder.mkdir()
        (folder / "service").touch()
    (control / "link").symlink_to(other)
    remove_control(str(control))
    assert not control.exists()
    control.symlink_to(other)
    remove_control(str(control))
    assert (other / "service").exists()
