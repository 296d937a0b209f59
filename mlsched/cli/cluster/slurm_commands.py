"""`slurm-commands`: putting Slurm's commands into a folder."""

import os
import shlex
import shutil
from pathlib import Path

from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput
from mlsched.slurm import programs


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return programs.MARK.encode() in file.read(4096)


def slurm_commands(parser: Parser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the folder, which then goes on your PATH")
    arguments = parser.read(url=False)
    folder = Path(arguments.folder).expanduser().absolute()
    paths = [folder / name for name in programs.NAMES]
    try:
        for path in (path for path in paths if os.path.lexists(path)):
            if not (path.is_file() and _is_ours(path)):
                raise BadInput(f"{path} exists, and is not mlsched's; choose another folder")
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            draft.touch(0o777)
            draft.write_text(programs.command_text(path.name))
            draft.replace(path)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from None
    if arguments.json:
        print_json({"folder": str(folder), "commands": programs.NAMES})
    say(f"wrote {', '.join(programs.NAMES)} to {folder}")
    if not ((found := shutil.which("sbatch")) and paths[0].samefile(found)):
        say(f'to use them: export PATH={shlex.quote(str(folder))}:"$PATH"')
