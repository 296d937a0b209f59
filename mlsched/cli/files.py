"""Writing results and plots to files that the user names."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from mlsched.cli.extras import need
from mlsched.errors import BadInput, MlschedError

#: The labels of the two axes, and each line's points by its name.
Panel = tuple[str, str, Mapping[str, Sequence[tuple[float, float]]]]


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Open a file that replaces `path` only if the block succeeds. A bad path fails at once."""
    in_place = path.exists() and not path.is_file()  # a pipe or a device
    draft = path if in_place else path.with_name(f".{path.name}.{os.getpid()}")
    try:
        file = draft.open("w", encoding="utf-8", newline="")
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
        if not in_place:
            draft.replace(path)
    except OSError as error:
        raise MlschedError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if not in_place:
            draft.unlink(missing_ok=True)


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"--plot {path}: expected a .png, .svg or .pdf file")


def check_plot(path: Path) -> None:
    check_suffix(path)
    need("--plot", "matplotlib")


def save_lines(file: BinaryIO, path: Path, panels: Sequence[Panel], log_x: bool = False) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5 * len(panels), 3.8), layout="constrained")
    for axes, (x, y, lines) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        drawn = [axes.plot(*zip(*points, strict=True), "o-")[0] for points in lines.values()]
        axes.set(xlabel=x, ylabel=y, ylim=(0, 1.05 * axes.get_ylim()[1]))
        if log_x:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        for text in axes.legend(drawn, lines, frameon=False, fontsize="small").get_texts():
            text.set_parse_math(False)
    figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
