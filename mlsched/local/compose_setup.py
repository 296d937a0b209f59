"""The first service of `docker-compose.yml`: passwords on first start, and writable volumes."""

import argparse
import os
import secrets
import stat
from pathlib import Path

from mlsched.local.home import write_private
from mlsched.local.redis_server import ACL_FILE, DURABILITY
from mlsched.model.members import Role
from mlsched.store.acl import first_acl_file, password_hash, rules
from mlsched.store.members import JOIN_USER


def prepare(secrets_folder: Path, joining: Path, data: Path, outputs: Path, owner: int) -> None:
    for name in ("redis-password", "flower-password"):
        if not (secrets_folder / name).exists():
            write_private(secrets_folder / name, secrets.token_hex(24), owner)
    if not (data / ACL_FILE).exists():
        write_private(
            data / ACL_FILE, first_acl_file((secrets_folder / "redis-password").read_text()), owner
        )
    # Jobs can read what their worker can, so workers get a volume without the admin's password.
    if not (joining / "password").exists():
        write_private(joining / "password", secrets.token_hex(24), owner)
    users = [u for u in (data / ACL_FILE).read_text().splitlines() if u.split()[1:2] != [JOIN_USER]]
    join = rules(JOIN_USER, Role.JOIN, password_hash((joining / "password").read_text()))
    write_private(
        data / ACL_FILE, "\n".join([*users, f"user {JOIN_USER} {' '.join(join)}\n"]), owner
    )
    options = {"aclfile": data / ACL_FILE, **DURABILITY}
    write_private(
        secrets_folder / "redis.conf", "".join(f'{k} "{v}"\n' for k, v in options.items()), owner
    )
    if os.geteuid() != 0:
        return
    for folder in (secrets_folder, joining, data):
        os.chown(folder, owner, owner)
    # The outputs are a folder of the host's. It keeps its owner, and the jobs' group may write.
    os.chown(outputs, -1, owner)
    outputs.chmod(outputs.stat().st_mode | stat.S_IRWXG)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--owner", type=int, required=True)
    parser.add_argument("--secrets", type=Path, required=True)
    parser.add_argument("--joining", type=Path, required=True)
    parser.add_argument("--outputs", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    prepare(
        arguments.secrets, arguments.joining, arguments.data, arguments.outputs, arguments.owner
    )
