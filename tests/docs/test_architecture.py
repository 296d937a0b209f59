"""The architecture page names the folders that there are."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_table_of_folders_has_every_package_and_no_other():
    table = (ROOT / "docs/architecture.md").read_text().split("| Folder |")[1].split("\n\n")[0]
    cells = " ".join(re.findall(r"^\|([^|]*)", table, re.M))
    packages = {path.parent.name for path in ROOT.glob("mlsched/*/__init__.py")}
    assert set(re.findall(r"`mlsched/(\w+)`", cells)) == packages
