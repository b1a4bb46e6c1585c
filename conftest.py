"""What all tests share, and the names that the examples in docstrings may use without defining them."""

import ast
import os

import pytest

import trace_remote as tr

# The defaults are public services, which no test may reach.
for variable in ("NDIF_HOST", "TRACE_REMOTE_DATA_URL", "TRACE_REMOTE_WIKIPEDIA"):
    os.environ[variable] = "http://127.0.0.1:9"
os.environ.pop("NDIF_API_KEY", None)

EXAMPLE_NAMES = {"model", "fact", "facts", "store"}
LONGEST_FIRST = [
    "test_ndif",
    "test_command",
    "test_harm",
    "test_tutorial",
    "test_edits",
    "test_reference",
    "examples",
    "test_editors",
]
"""Groups of tests that must start early, or one core would be left to finish them alone."""


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and so do all the examples, so each such group goes to one process."""

    def group(item):
        return "examples" if isinstance(item, pytest.DoctestItem) else item.path.stem

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
        if group(item) == "examples":
            item.add_marker("slow")
    yield
    items.sort(key=lambda item: [*LONGEST_FIRST, group(item)].index(group(item)))


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    os.environ["TRACE_REMOTE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def example_model():
    return tr.load("distilbert/distilgpt2", device_map="cpu")


@pytest.fixture(scope="session")
def example_fact():
    return tr.Fact("{} was developed by", "Windows XP", "Microsoft")


@pytest.fixture(scope="session")
def example_facts(example_model):
    return tr.known(example_model, tr.read_facts("builtin"), n=6)


@pytest.fixture(scope="session")
def example_store(example_model, example_facts, tmp_path_factory):
    folder, noise = tmp_path_factory.mktemp("store"), tr.Noise(samples=2)
    for experiment in (tr.restore, tr.sever, tr.restore_heads):
        experiment(example_model, example_facts, noise=noise, store=folder)
    tr.run(example_model, tr.Controls(noise), example_facts, store=folder)
    for experiment in (tr.knockout, tr.knockout_heads, tr.knockout_edges, tr.lens):
        experiment(example_model, example_facts, store=folder)
    return tr.open_store(folder)


def undefined_names(examples):
    """The names that a docstring's examples read before they assign them."""
    undefined, assigned = set(), set()
    for example in examples:
        names = [node for node in ast.walk(ast.parse(example.source)) if isinstance(node, ast.Name)]
        undefined |= {name.id for name in names if isinstance(name.ctx, ast.Load)} - assigned
        assigned |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return undefined


@pytest.fixture(autouse=True)
def example_namespace(request):
    """Run a docstring's examples in an empty folder, and build only the names that they use."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    doctest = request.node.dtest
    used = undefined_names(doctest.examples) & EXAMPLE_NAMES
    doctest.globs.clear()  # a reader does not have the module's own imports
    doctest.globs.update(
        {name: request.getfixturevalue(f"example_{name}") for name in used}, tr=tr, __name__="__main__"
    )
