"""Freezing a working tree: what git tracks or would track, as it is on disk now."""

import io
import os
import stat
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlsched.errors import BadInput
from mlsched.model import wording
from mlsched.model.spec import DIFF_FILE

MAX_FILES = 50_000
#: A new file that is larger is only named in the diff.
_LISTED_BYTES = 100_000
#: Left out where there is no repository to say what belongs.
CLUTTER = (".git", ".venv", "venv", "__pycache__", "node_modules", ".ipynb_checkpoints")


class Frozen(NamedTuple):
    archive: bytes
    root: Path
    #: Where the command runs, within the tree.
    subfolder: str
    names: frozenset[str]
    commit: str | None
    has_edits: bool

    def relocate(self, argument: str) -> str:
        """Point the full path of a frozen file at the copy, or the job would read later edits.

        A folder stays as it is: it may well hold data, or be meant for outputs.
        """
        flag, equals, path = (
            ("", "", argument) if argument.startswith("/") else argument.partition("=")
        )
        name = self._name(path)
        return flag + equals + self._from_workdir(name) if name and name in self.names else argument

    def relocate_imports(self, variables: dict[str, str]) -> dict[str, str]:
        def move(entry: str) -> str:
            name = self._name(os.path.realpath(entry)) if entry.startswith("/") else None
            frozen = name == "." or (
                name and any(each.startswith(f"{name}/") for each in self.names)
            )
            return self._from_workdir(name) if name and frozen else entry

        if "PYTHONPATH" not in variables:
            return variables
        entries = variables["PYTHONPATH"].split(os.pathsep)
        return variables | {"PYTHONPATH": os.pathsep.join(map(move, entries))}

    def _name(self, full_path: str) -> str | None:
        path = Path(os.path.realpath(os.path.dirname(full_path)), os.path.basename(full_path))
        inside = full_path.startswith("/") and path.is_relative_to(self.root)
        return str(path.relative_to(self.root)) if inside else None

    def _from_workdir(self, name: str) -> str:
        return os.path.join(".", os.path.relpath(self.root / name, self.root / self.subfolder))


def _git(folder: Path, *arguments: str) -> bytes | None:
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    except FileNotFoundError:
        return None
    return done.stdout if done.returncode == 0 else None


def _names(root: Path, listing: bytes) -> Iterator[str]:
    """Yield the files in git's listing, and those inside submodules and nested repositories."""
    for name in sorted({os.fsdecode(name).rstrip("/") for name in listing.split(b"\0") if name}):
        if (root / name / ".git").exists() and not (root / name).is_symlink():
            yield from (f"{name}/{inner}" for inner in _list_repository(root / name))
        else:
            yield name


def _list_repository(root: Path) -> Iterator[str]:
    listing = _git(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    if listing is None:
        raise BadInput(f"--snapshot: git cannot list the files of {root}")
    return _names(root, listing)


def _list_folder(root: Path) -> Iterator[str]:
    """List a folder outside git. A temporary empty repository lets .gitignore apply here too."""
    with tempfile.TemporaryDirectory() as scratch:
        listing = None
        if _git(root, "init", "--quiet", "--bare", scratch) is not None:
            excludes = (f"--exclude={name}" for name in CLUTTER)
            borrowed = (f"--git-dir={scratch}", "--work-tree=.")
            listing = _git(
                root, *borrowed, "ls-files", "-z", "--others", "--exclude-standard", *excludes
            )
    if listing is not None:
        yield from _names(root, listing)
        return
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = sorted(name for name in subfolders if name not in CLUTTER)
        links = [name for name in subfolders if Path(folder, name).is_symlink()]
        yield from (str(Path(folder, name).relative_to(root)) for name in sorted(files + links))


def root_of(folder: Path) -> tuple[Path, bool]:
    """Return the repository around `folder` and True, or else the folder itself and False."""
    top = _git(folder, "rev-parse", "--show-toplevel")
    # A folder that its repository ignores is a tree of its own.
    if top is None or _git(folder, "check-ignore", "--quiet", ".") is not None:
        return folder, False
    return Path(os.fsdecode(top.rstrip(b"\n"))), True


def _edits(root: Path, files: dict[str, os.stat_result]) -> bytes:
    """Return a patch for `git apply` with all uncommitted changes, untracked files included."""
    plain = (
        "--no-ext-diff",
        "--no-color",
        "--src-prefix=a/",
        "--dst-prefix=b/",
        "--submodule=diff",
    )
    parts = [_git(root, "diff", *plain, "HEAD") or b""]
    untracked = _git(root, "ls-files", "-z", "--others", "--exclude-standard") or b""
    for name in untracked.split(b"\0"):
        if not ((status := files.get(os.fsdecode(name))) and stat.S_ISREG(status.st_mode)):
            continue
        content = (
            (root / os.fsdecode(name)).read_bytes() if status.st_size < _LISTED_BYTES else b"\0"
        )
        if b"\0" in content or not content:
            parts.insert(0, b"New, and not listed: %b\n" % name)
            continue
        lines = content.removesuffix(b"\n").split(b"\n")
        parts.append(b"diff --git a/%b b/%b\nnew file mode 100644\n" % (name, name))
        parts.append(b"--- /dev/null\n+++ b/%b\n@@ -0,0 +1,%d @@\n" % (name, len(lines)))
        parts += (b"+%b\n" % line for line in lines)
        parts.append(b"" if content.endswith(b"\n") else b"\\ No newline at end of file\n")
    return b"".join(parts)


def freeze(folder: Path, limit_mib: int) -> Frozen:
    if not folder.is_dir():
        raise BadInput(f"--snapshot: folder {folder} does not exist")
    folder = folder.resolve()
    root, in_repository = root_of(folder)
    try:
        names = _list_repository(root) if in_repository else _list_folder(root)
        files = _measure(root, names, limit_mib)
        head = _git(root, "rev-parse", "--verify", "--quiet", "HEAD") if in_repository else None
        commit, edits = (head.decode().strip(), _edits(root, files)) if head else (None, b"")
        archive = _archive(
            root, files, edits and b"Against commit %b\n%b" % ((head or b"").strip(), edits)
        )
        subfolder = str(folder.relative_to(root))
        return Frozen(archive, root, subfolder, frozenset(files), commit, bool(edits))
    except OSError as error:
        raise BadInput(f"--snapshot: cannot read {error.filename}: {error.strerror}") from None
    except UnicodeEncodeError as error:
        raise BadInput(f"--snapshot: the file name {error.object!r} is not valid UTF-8") from None


def _measure(root: Path, names: Iterator[str], limit_mib: int) -> dict[str, os.stat_result]:
    files: dict[str, os.stat_result] = {}
    total = 0
    for name in names:
        try:
            status = (root / name).lstat()
        except (FileNotFoundError, NotADirectoryError):
            continue  # tracked, and deleted since
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            files[name] = status
            total += status.st_size
        if len(files) > MAX_FILES:
            raise BadInput(
                f"--snapshot: {root} has more than {MAX_FILES} files; list data in .gitignore"
            )
        if total > limit_mib << 20:
            largest = max(files, key=lambda name: files[name].st_size)
            raise BadInput(
                f"--snapshot: {root} holds more than the limit of {wording.size(limit_mib)} "
                f"({largest} is {wording.size(files[largest].st_size / 2**20)}); "
                "list data in .gitignore, or raise the setting snapshot_limit"
            )
    return files


def _link_target(root: Path, link: Path) -> bytes:
    """Return a link's target, made absolute if it leaves the tree and would dangle in a copy."""
    target = os.readlink(link)
    full = os.path.normpath(link.parent / target)
    return os.fsencode(target if Path(full).is_relative_to(root) else full)


def _archive(root: Path, files: dict[str, os.stat_result], diff: bytes) -> bytes:
    """Zip the files without their times, so that the same tree is stored only once."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as bundle:
        if diff and DIFF_FILE not in files:
            (member := zipfile.ZipInfo(DIFF_FILE)).external_attr = (stat.S_IFREG | 0o644) << 16
            bundle.writestr(member, diff, zipfile.ZIP_DEFLATED, compresslevel=1)
        for name, status in files.items():
            member, path = zipfile.ZipInfo(name), root / name
            member.external_attr = status.st_mode << 16
            is_link = stat.S_ISLNK(status.st_mode)
            content = _link_target(root, path) if is_link else path.read_bytes()
            bundle.writestr(member, content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
