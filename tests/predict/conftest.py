import json

import pytest

from mlsched.cli.main import main


@pytest.fixture
def replay(tmp_path, capsys):
    def run(lines, *options, more=()):
        paths = []
        for number, each in enumerate([*more, lines]):
            paths.append(path := tmp_path / f"{number}.log")
            path.write_bytes(each if isinstance(each, bytes) else "\n".join(each).encode())
        assert main(["replay", *map(str, paths), "--json", *options]) == 0
        rows = json.loads(capsys.readouterr().out)
        return rows if more else rows[0]

    return run
