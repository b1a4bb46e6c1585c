"""Which tests are left to `make test-slow`.

They are those that use a trained model, another process or an NDIF server, or that draw a whole report.
The rule reads a test's source, and that of the fixtures, helpers and constants that the test names. So a new test
lands in its tier unasked. The markers `slow` and `quick` overrule it.
"""

import ast
import functools
import re
from pathlib import Path

SLOW_NAMES = {"trained", "subprocess", "control"}  # conftest's loader of trained models; control runs the NDIF server
SLOW_TEXT = re.compile(r"(openai-community|distilbert|HuggingFaceTB|EleutherAI)/[\w.-]+|study|report")
"""A trained model's name, or a command that draws the report."""
LONG = re.compile(
    r"""gpt2-medium] | SmolLM2-135M-Instruct-sandboxed] | made_more_gently\[(surname|numbered)]
    | test_(restarting_the_api|a_killed_client|the_built_wheel|two_processes_share|editing_recipes|damage_stops)
    | pairs_on_ndif_equal_local_ones\[sandboxed]
    | test_a_trusted_ndif_server_gives_the_same_editor | test_ndif_writes_the_same_text
    | test_the_command_continues_a_file_and_draws_its_curves
    | test_(edits_are_made_on_a_trusted|heads_edges_patches_and_swaps_in_a_sandbox|the_descent_of_a_sweep|pair_recipes)
    | test_a_subject_of_one_token_at_position_0""",
    re.VERBOSE,
)
"""The slow tests that are left to `make test-long`, by name, so that CI stays under half an hour."""


@functools.cache
def definitions(file: Path) -> dict[str, ast.AST]:
    """The file's functions, classes and constants, with those that it imports from the files beside it."""
    found = {}
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign):
            found |= {name.id: node for target in node.targets for name in ast.walk(target) if hasattr(name, "id")}
        elif isinstance(node, ast.ImportFrom) and (beside := file.with_name(f"{node.module}.py")).exists():
            found = definitions(beside) | found
    return found


def is_slow(file: Path, names: set[str]) -> bool:
    """`names` are those of a test in `file` and of its fixtures."""
    defined, waiting, seen = definitions(file), set(names), set()
    while waiting:
        name = waiting.pop()
        seen.add(name)
        for node in ast.walk(defined[name]) if name in defined else ():
            if isinstance(node, ast.Constant) and SLOW_TEXT.fullmatch(str(node.value)):
                return True
            if isinstance(node, ast.Attribute) and ast.unparse(node) == "tr.report.write":
                return True
            if isinstance(node, ast.Name) and node.id not in seen:
                waiting.add(node.id)
    return bool(seen & SLOW_NAMES)
