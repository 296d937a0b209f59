"""The manual lists the whole public surface, and nothing that is not there."""

import re
from pathlib import Path

import pytest

import mlsched
from mlsched.cli.main import COMMANDS, main
from mlsched.model.options import OPTIONS, flag
from mlsched.model.settings import KEYS, Settings

ROOT = Path(__file__).parents[1]


def table(page, heading):
    """The rows under a heading, by the first name in backticks of each."""
    section = (ROOT / "docs" / page).read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `?([\w. -]*[\w])(.*)\|$", section, re.M)
    return {name.split()[0]: rest for name, rest in rows}


def test_every_option_is_listed_with_its_help():
    rows = table("jobs.md", "Options")
    assert rows.keys() - {"Option"} == {flag(name) for name in OPTIONS}
    assert all(option.help in rows[flag(name)] for name, option in OPTIONS.items())


def test_every_setting_is_listed_with_its_default():
    rows = table("cluster.md", "Settings")
    assert rows.keys() - {"Key"} == KEYS.keys()
    for key, (field, parse) in KEYS.items():
        if (default := getattr(Settings(), field)) is not None:
            assert parse(rows[key].split("`")[2]) == default, key


@pytest.mark.parametrize("command", sorted(COMMANDS.keys() - {"submit", "run"}))
def test_every_command_is_listed_with_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", capsys.readouterr().out, re.M))
    listed = set(re.findall(r"`(--[\w-]+)`", table("reference.md", "Commands")[command]))
    assert listed == flags - {"--help", "--url", "--json"}


def test_every_python_name_is_listed():
    assert table("reference.md", "Python").keys() - {"Name"} == set(mlsched.__all__)


def test_every_json_field_is_listed(cluster):
    job = cluster.submit(["true"]).wait(60)
    shown = cluster.json("show", job.id)
    objects = {
        "Job": shown,
        "Task": shown["tasks"][0],
        "Usage": shown["tasks"][0]["usage"],
        "Why": job.why(),
        "Node": cluster.client.nodes()[0],
        "Info": cluster.json("info"),
    }
    rows = table("reference.md", "JSON")
    for name, content in objects.items():
        listed = set(re.findall(r"`(\w+)`", rows[name].split("|")[2])) - {"show"}
        assert listed == content.keys(), name


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
