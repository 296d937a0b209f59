"""The folder on a job's PYTHONPATH: `import mlsched`, and the hooks for its trainers."""

import os
from functools import cache
from pathlib import Path

import mlsched.runtime

_METADATA = "mlsched_hooks-1.dist-info"
_ENTRY_POINTS = b"""\
[lightning.pytorch.callbacks_factory]
mlsched = _mlsched.hooks.for_lightning:for_lightning

[pytorch_lightning.callbacks_factory]
mlsched = _mlsched.hooks.for_lightning:for_pytorch_lightning
"""
_AT_THE_TOP = {"shim.py": "mlsched.py", "sitecustomize.py": "sitecustomize.py"}


@cache
def _files() -> dict[str, bytes]:
    """Return the library's files, each after those it imports, as a job may start midway."""
    source = Path(mlsched.runtime.__file__).parent
    package = {str(path.relative_to(source)): path.read_bytes() for path in source.rglob("*.py")}
    top = {name: package.pop(own) for own, name in _AT_THE_TOP.items()}
    return {
        **{f"_mlsched/{name}": content for name, content in package.items()},
        f"{_METADATA}/METADATA": b"Metadata-Version: 2.1\nName: mlsched-hooks\nVersion: 1\n",
        f"{_METADATA}/entry_points.txt": _ENTRY_POINTS,
        **top,
    }


def install(folder: Path) -> Path:
    for name, content in _files().items():
        if not (path := folder / name).exists() or path.read_bytes() != content:
            for parent in reversed(Path(name).parents):
                (folder / parent).mkdir(exist_ok=True)
                (folder / parent).chmod(0o755)
            draft = path.with_name(f"{path.name}.{os.getpid()}")
            draft.write_bytes(content)
            draft.chmod(0o644)
            draft.replace(path)
    return folder


def python_path(own: str | None, library: Path, workdir: str) -> str:
    """Append the library. Prepend it if the job has a `sitecustomize`, as only one is run."""
    entries = [each for each in own.split(os.pathsep) if each != str(library)] if own else []
    ours = [] if os.pathsep in str(library) else [str(library)]
    names = ("sitecustomize.py", "sitecustomize")
    has_own = any(
        os.path.lexists(os.path.join(workdir, e, name)) for e in entries for name in names
    )
    return os.pathsep.join([*ours, *entries] if has_own else [*entries, *ours])
