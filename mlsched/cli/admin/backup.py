"""`backup` and `restore`."""

import os
from pathlib import Path

from mlsched.api import admin
from mlsched.cli.parser import Parser
from mlsched.cli.terminal import print_json, say
from mlsched.errors import BadInput, Unreachable
from mlsched.local.finding import given_url
from mlsched.local.home import Home


def backup(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the backup file")
    arguments = parser.read()
    home, path = Home.find(), arguments.file
    if not given_url(arguments.url) and not (home.path / "redis").is_dir():
        raise Unreachable(f"{home.path} holds no cluster")
    if path.exists() and not (path.is_file() and admin.is_backup(path)):
        raise BadInput(f"{path} exists, and is not a backup; give another name")
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    try:
        with open(descriptor, "wb") as file:
            file.writelines(admin.dump(arguments.url, home))
            file.flush()
            os.fsync(descriptor)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    say(f"wrote {path}; it holds the environments of unfinished jobs, so keep it private")
    if arguments.json:
        print_json({"file": str(path.absolute())})


def restore(parser: Parser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the backup file")
    arguments = parser.read()
    try:
        with arguments.file.open("rb") as file:
            admin.restore(arguments.url, Home.find(), file)
    except (BadInput, FileNotFoundError, IsADirectoryError, PermissionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BadInput(f"cannot restore {arguments.file}: {cause}") from None
    say(f"restored {arguments.file}; jobs that were queued in it will run once the cluster is up")
    if arguments.json:
        print_json({"file": str(arguments.file.absolute())})
