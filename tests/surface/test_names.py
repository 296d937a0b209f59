"""The names that the code declares are those in the listing."""

import ast
import asyncio
import inspect
import re
from contextlib import suppress

import pytest

import mlsched
from mlsched.cli.main import COMMANDS, main
from mlsched.cli.parser import Parser
from mlsched.model.job import Reason, State
from mlsched.model.node import NodeState
from mlsched.model.plan import Obstacle
from mlsched.model.settings import KEYS
from mlsched.registry import PLACEMENTS, POLICIES, SUBCOMMANDS
from mlsched.serving import catalogue
from mlsched.serving.gateway import app
from mlsched.serving.planning import file as plan_file
from mlsched.sim.setup import POOL
from mlsched.slurm import flags
from mlsched.spec import graph
from mlsched.spec.options import OPTIONS, flag
from mlsched.web.server import routes
from tests.surface import listing
from tests.surface.listing import LISTED, ROOT, check, check_all

ABOUT_ITSELF = ("help", "usage", "verbose", "version")


def sources():
    return [path for top in ("mlsched", "beat", "workers") for path in (ROOT / top).rglob("*.py")]


class Declared(Exception):
    pass


def entries_of(action):
    """A flag's spellings, or a place's name; then the words that it may be given."""
    shown = str(action.metavar)
    words = action.choices or (re.fullmatch(r"[a-z\d]+(\|[a-z\d]+)+", shown) and shown.split("|"))
    if not action.option_strings:
        return list(words or [shown])
    flags = [each for each in action.option_strings if each not in ("-h", "--help")]
    return flags + [f"{flags[-1]}={word}" for word in words or ()]


def test_commands_and_their_arguments(monkeypatch):
    def stop(parser, *_):
        raise Declared(parser._actions)

    monkeypatch.setattr(Parser, "parse_known_intermixed_args", stop)
    found = {}
    for command in [*COMMANDS, *map(" ".join, SUBCOMMANDS)]:
        with pytest.raises(Declared) as declared:
            main(command.split())
        found[command] = {entry for each in declared.value.args[0] for entry in entries_of(each)}
    options = found["submit"] - {"FILE", "--url", "--json"}
    check("job flags", options)
    for command in ("submit", "run"):
        assert options <= found[command]
        found[command] -= options
    fixed = ("--array", "--sweep", "--samples", "--tasks", "--launcher")
    assert {each for each in options if not each.startswith(fixed)} <= found["rerun"]
    found["rerun"] -= options
    check_all("command", found)


@pytest.mark.parametrize("words", ["--version", "--help", "-h", "help", "help up", "up -h"])
def test_help_and_version(words, capsys):
    with suppress(SystemExit):
        assert main(words.split()) == 0
    assert "mlsched" in capsys.readouterr().out


def test_a_job_option_has_one_name_as_a_flag_a_key_and_a_keyword():
    check("job keywords", OPTIONS)
    assert set(map(flag, OPTIONS)) <= set(LISTED["job flags"])


@pytest.mark.parametrize(
    ("group", "found"),
    {
        "settings": KEYS,
        "states": State,
        "reasons": Reason,
        "obstacles": Obstacle,
        "node states": [*NodeState, "drained", "faulty"],
        "policies": POLICIES,
        "placements": [*PLACEMENTS, POOL],
        "models": catalogue.BUILT_IN,
        "keys of a task": graph._KEYS,
        "keys of a plan's device": plan_file._DEVICE,
        "keys of a plan's model": plan_file._MODEL,
        "keys of a plan's profile": plan_file._POINT,
        "sbatch directives": [
            f"--{name}" for name in flags.honoured("sbatch") if name not in ABOUT_ITSELF
        ],
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fixed_words(group, found):
    check(group, map(str, found))


def test_exit_statuses():
    errors = (getattr(mlsched, name) for name in mlsched.__all__)
    found = (f"{e.__name__}={e.exit_status}" for e in errors if hasattr(e, "exit_status"))
    check("exit statuses", found)


def test_every_variable_in_the_source_is_public_or_known_to_be_internal():
    text = "".join(path.read_text() for path in sources())
    named = set(re.findall(r"""["']([A-Z][A-Z_]+)["']""", text))
    given = {name for names in listing.listed("variables given").values() for name in names}
    ours = {name for name in named if name.startswith("MLSCHED_")} - given
    check("variables read", named & set(LISTED["variables read"]))
    check("internal variables", ours - set(LISTED["variables read"]))
    check("variables of Spark", (name for name in LISTED["variables of Spark"] if name in text))
    compose = (ROOT / "docker-compose.yml").read_text()
    check("variables of compose", re.findall(r"\$\{(\w+)", compose))


def parameters(node):
    """With the position of each that has one, so that a change of order shows."""
    given = node.args
    places = [each.arg for each in given.posonlyargs + given.args if each.arg != "self"]
    defaults = [None] * (len(places) - len(given.defaults)) + given.defaults + given.kw_defaults
    names = [f"{place}.{name}" for place, name in enumerate(places, start=1)]
    names += [each.arg for each in given.kwonlyargs]
    stars = [f"{star}{v.arg}" for star, v in (("*", given.vararg), ("**", given.kwarg)) if v]
    return [*zip(names, defaults, strict=True), *((name, None) for name in stars)]


def signature(node):
    def shown(default):
        if isinstance(default, ast.Name):  # that of `build`, whose own module would load torch
            return repr(getattr(catalogue, default.id))
        return ast.unparse(default)

    return [name + (f"={shown(default)}" if default else "") for name, default in parameters(node)]


def describe(name, module):
    """Read from the source, since Lightning and Transformers need not be installed."""
    tree = ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text())
    (node,) = (each for each in tree.body if getattr(each, "name", None) == name.split(".")[-1])
    if isinstance(node, ast.FunctionDef):
        return {f"{name}()": signature(node)}
    found = {}
    members = {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)}
    for each in ast.walk(node):
        is_stored = isinstance(each, ast.Attribute) and isinstance(each.ctx, ast.Store)
        if is_stored and ast.unparse(each.value) == "self":
            members.add(each.attr)
    for each in (each for each in node.body if isinstance(each, ast.FunctionDef)):
        if each.name == "__init__":
            found[f"{name}()"] = signature(each)
        elif each.decorator_list or each.name in ("__enter__", "__iter__"):
            members.add(each.name)
        elif not each.name.startswith(("_", "on_")):  # the hooks are the trainers' own names
            found[f"{name}.{each.name}()"] = signature(each)
    return found | {name: [m for m in members if not m.startswith("_") or m.endswith("__")]}


def test_python_names_and_signatures():
    found = {"mlsched": [*mlsched.__all__, "__version__"]}
    assert mlsched.__version__
    for name in mlsched.__all__:
        thing = getattr(mlsched, name)
        if inspect.isclass(thing) and issubclass(thing, Exception):
            found[f"mlsched.{name}"] = [base.__name__ for base in thing.__bases__]
        else:
            found |= describe(f"mlsched.{name}", thing.__module__)
    del found["mlsched.Job()"]  # only a client makes one
    for path in sources():
        declared = re.search(r"(?ms)^__all__ = (\[.*?\])", path.read_text())
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        if declared and module != "mlsched.__init__":
            found[module] = ast.literal_eval(declared[1])
            for name in found[module]:
                found |= describe(f"{module}.{name}", module)
    check_all("python", {name: each for name, each in found.items() if each or "()" in name})


def test_the_routes_of_a_gateway():
    """It is asked for each listed path, and for each that its source matches."""

    def word(pattern):
        return pattern.value.value if isinstance(pattern, ast.MatchValue) else "NAME"

    async def nothing():
        return {}

    async def status(path):
        sent = asyncio.Queue()
        method = "POST" if path.endswith(("/infer", "/embeddings")) else "GET"
        scope = {"method": method, "path": path, "headers": [(b"authorization", b"Bearer t")]}
        await app.App({"NAME": None}, "t", engine_port=1)(scope, nothing, sent.put)
        return sent.get_nowait()["status"]

    paths = {*LISTED["routes of a gateway"], *LISTED["internal routes of a gateway"]}
    for node in ast.walk(ast.parse(inspect.getsource(app))):
        if isinstance(node, ast.MatchSequence):
            paths.add("/" + "/".join(map(word, node.patterns)))
    served = {path for path in paths if asyncio.run(status(path)) not in (404, 405)}
    internal = {path for path in served if path.startswith("/mlsched/")}
    check("routes of a gateway", served - internal)
    check("internal routes of a gateway", internal)


def test_the_routes_of_the_dashboard():
    patterns = [pattern for pattern, *_ in routes(None) if not pattern.startswith("/api/")]
    check("routes of the dashboard", ["/" if re.fullmatch(p, "/") else p for p in patterns])


@pytest.mark.parametrize(
    ("found", "message"), [(["queued"], "BROKEN PROMISE"), ([*State, "new"], "has gained new")]
)
def test_a_removal_and_an_addition_both_fail(found, message):
    with pytest.raises(AssertionError, match=message):
        check("states", found)
