"""Every public function, class and method is documented: each argument, what comes back, and an example.

`make test-slow` runs the examples. A method that only the package itself calls says `:meta private:` in its docstring,
which also keeps it out of the API reference.
"""

import inspect
import re

import pytest

import trace_remote as tr

PUBLIC = {
    f"{prefix}.{name}": value
    for prefix, module in {"tr": tr, "tr.analysis": tr.analysis, "tr.report": tr.report}.items()
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value)
}


def section(doc, *titles):
    return "".join(re.findall(rf"^(?:{'|'.join(titles)}):\n((?:    .*\n|\n)*)", doc + "\n", re.M))


def is_private(member):
    return ":meta private:" in (inspect.getdoc(member) or "")


def unnamed(function, doc):
    """The arguments that have no entry in the docstring."""
    entries = re.findall(r"^    \*{0,2}(\w+(?:, \w+)*)(?: \(.*?\))?:", section(doc, "Args", "Attributes"), re.M)
    named = {name for entry in entries for name in entry.split(", ")} | {"self", "cls"}
    return [f"the argument {name}" for name in inspect.signature(function).parameters if name not in named]


def function_lacks(function, is_shown_elsewhere=False):
    doc = inspect.getdoc(function) or ""
    if not doc:
        return ["a docstring"]
    lacks = unnamed(function, doc)
    if inspect.signature(function).return_annotation != "None" and not section(doc, "Returns", "Yields").strip():
        lacks.append("Returns:")
    if ">>>" not in section(doc, "Examples") and not is_shown_elsewhere:
        lacks.append("an example")
    return lacks


def class_lacks(kind):
    doc = inspect.cleandoc(kind.__doc__ or "")
    lacks = [] if ">>>" in section(doc, "Examples") else ["an example"]
    if inspect.isfunction(kind.__init__) and not is_private(kind.__init__):
        lacks += unnamed(kind.__init__, doc)
    bases = [base for base in kind.__mro__ if base.__module__.startswith("trace_remote")]
    for name, member in vars(kind).items():
        # An override is documented where the method is first defined.
        if name.startswith("_") or any(name in vars(base) for base in bases[1:]):
            continue
        if is_private(getattr(kind, name)):
            continue
        if isinstance(member, property):
            lacks += [] if member.__doc__ else [f"{name}: a docstring"]
        elif inspect.isfunction(getattr(member, "__func__", member)):
            in_class_example = bool(re.search(rf"(\.|def ){name}\(", section(doc, "Examples")))
            lacks += [f"{name}: {lack}" for lack in function_lacks(getattr(kind, name), in_class_example)]
    return lacks


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    value = PUBLIC[name]
    lacks = class_lacks(value) if inspect.isclass(value) else function_lacks(value)
    assert not lacks, f"{name} lacks {'; '.join(lacks)}"


def test_what_a_docstring_lacks_is_found():
    def scale(values, factor) -> list:
        """Multiply the values by the factor.

        Args:
            values: Some numbers.
        """

    assert function_lacks(scale) == ["the argument factor", "Returns:", "an example"]
