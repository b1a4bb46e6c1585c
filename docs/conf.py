"""The site that `make docs` builds. The pages are plain Markdown; what only Sphinx understands is added here."""

import inspect
import re

import trace_remote as tr

project = "trace-remote"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "sphinxarg.ext"]
exclude_patterns = [".ipynb_checkpoints"]
html_theme = "furo"
html_title = project

myst_heading_anchors = 3
nb_execution_mode = "off"  # the tutorial is saved with its outputs, and `make test-slow` runs it
default_role = "code"
smartquotes = False  # it would turn the -- of an option into a dash
autodoc_typehints = "none"  # most name types that are imported only for type checking
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autosummary_generate = False
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

API_SECTIONS = {
    "Functions": (tr, inspect.isfunction),
    "Classes": (tr, inspect.isclass),
    "Analysis": (tr.analysis, callable),
    "Figures and reports": (tr.report, callable),
}


def directive(name, *lines):
    return "\n".join(["", f"```{{{name}}}", *lines, "```", ""])


def sidebar(index):
    """Each section of the index page, with the pages that it lists."""
    for title, body in re.findall(r"^## (.*)\n((?:[^#].*\n?)*)", index, re.M):
        pages = [f"{text} <{page}>" for text, page in re.findall(r"^- \[(.*?)\]\(([\w-]+)\.\w+\)", body, re.M)]
        yield directive("toctree", ":hidden:", f":caption: {title}", "", *pages)


def api_reference(page):
    for title, (module, belongs) in API_SECTIONS.items():
        names = [name for name in module.__all__ if belongs(getattr(module, name))]
        yield f"\n## {title}\n"
        summary = [".. autosummary::", "   :signatures: none", "", *(f"   {name}" for name in names)]
        yield directive("eval-rst", f".. currentmodule:: {module.__name__}", "", *summary)
        for name in names:
            is_class = inspect.isclass(getattr(module, name))
            entry = f".. autoclass:: {name}\n   :members:" if is_class else f".. autofunction:: {name}"
            yield directive("eval-rst", entry)


def command_reference(page):
    options = [":module: trace_remote.cli.arguments", ":func: build_parser", ":prog: trace-remote", ":nodefault:"]
    yield directive("eval-rst", ".. argparse::", *(f"   {option}" for option in options))


def complete_page(app, name, source):
    if additions := {"index": sidebar, "api": api_reference, "commands": command_reference}.get(name):
        source[0] += "".join(additions(source[0]))


def setup(app):
    app.connect("source-read", complete_page)
