import io
import os
import subprocess
import zipfile

import pytest

from mlsched import BadInput
from mlsched.api.snapshot import freeze
from mlsched.local.snapshot_archive import SnapshotArchive


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def git(root, *arguments):
    subprocess.run(["git", *arguments], cwd=root, check=True, capture_output=True)


def thaw(archive, folder):
    (folder / "a.zip").write_bytes(archive)
    SnapshotArchive(str(folder / "a.zip"), str(folder / "out"), 1000).unpack()
    return folder / "out"


def test_tracked_and_unignored_files_travel_as_they_are_on_disk(tmp_path):
    root = tmp_path / "repo"
    make(
        root,
        {
            "src/run.sh": "old",
            "gone.py": "",
            ".gitignore": "data/\n",
            "data/big": "",
            "lib/x.py": "",
        },
    )
    git(root / "lib", "init")
    git(root, "init")
    git(root, "add", "src", "gone.py")
    make(root, {"src/run.sh": "edited", "new.py": ""})
    (root / "gone.py").unlink()
    (root / "src/run.sh").chmod(0o755)
    (root / "sets").symlink_to("../datasets")
    frozen = freeze(root / "src", 1)
    assert frozen.names == {".gitignore", "src/run.sh", "new.py", "lib/x.py", "sets"}
    assert (frozen.subfolder, frozen.relocate(str(root / "new.py"))) == ("src", "./../new.py")
    assert frozen.relocate(str(root / "data/big")) == str(root / "data/big")
    assert frozen.relocate(f"--config={root}/src/run.sh") == "--config=./run.sh"
    imports = frozen.relocate_imports({"PYTHONPATH": f"{root}/lib:{root}/data:/opt"})
    assert imports == {"PYTHONPATH": f"./../lib:{root}/data:/opt"}
    out = thaw(frozen.archive, tmp_path)
    assert (out / "src/run.sh").read_text() == "edited"
    assert os.access(out / "src/run.sh", os.X_OK)
    assert os.readlink(out / "sets") == str(tmp_path / "datasets")


@pytest.mark.parametrize("has_git", [True, False])
def test_a_folder_without_a_repository_travels_without_its_clutter(tmp_path, monkeypatch, has_git):
    make(tmp_path, {"train.py": "", ".venv/lib/x": "", "a/__pycache__/x.pyc": "", "a/b.py": ""})
    if not has_git:
        monkeypatch.setenv("PATH", "/nowhere")
    assert freeze(tmp_path, 1).names == {"train.py", "a/b.py"}


def test_the_same_tree_gives_the_same_bytes(tmp_path):
    make(tmp_path, {"train.py": "x"})
    first = freeze(tmp_path, 1).archive
    os.utime(tmp_path / "train.py", (0, 0))
    assert freeze(tmp_path, 1).archive == first


def test_a_tree_past_the_limit_is_refused_with_its_largest_file(tmp_path):
    make(tmp_path, {"train.py": ""})
    with (tmp_path / "weights.pt").open("wb") as file:
        file.truncate(50 << 30)
    with pytest.raises(BadInput, match=r"limit of 100M \(weights.pt is 50G\)"):
        freeze(tmp_path, 100)


def test_only_what_the_job_made_or_changed_stays_and_a_retry_finds_it(tmp_path):
    make(tmp_path / "tree", {"a/b/same.py": "1", "edited.txt": "1"})
    out = thaw(freeze(tmp_path / "tree", 1).archive, tmp_path)
    make(out, {"edited.txt": "2", "a/model.pt": "3"})
    SnapshotArchive(str(tmp_path / "a.zip"), str(out), 1000).clear()
    assert sorted(str(p.relative_to(out)) for p in out.rglob("*")) == [
        "a",
        "a/model.pt",
        "edited.txt",
    ]
    SnapshotArchive(str(tmp_path / "a.zip"), str(out), 1000).unpack()
    assert [(out / name).read_text() for name in ("a/b/same.py", "edited.txt")] == ["1", "2"]


def test_nothing_is_unpacked_outside_the_tree(tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        bundle.writestr("../escaped", "x")
    with pytest.raises(ValueError, match="outside"):
        thaw(buffer.getvalue(), tmp_path)
    assert not (tmp_path / "escaped").exists()
