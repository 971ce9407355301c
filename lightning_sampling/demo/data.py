"""Make the demo's sources: real text that comes with Python itself, and two synthetic ones."""

import ast
import inspect
import random
import string
from importlib import import_module
from pydoc_data.topics import topics

_MODULES = (
    "argparse",
    "calendar",
    "difflib",
    "fractions",
    "heapq",
    "shutil",
    "tarfile",
    "textwrap",
)


def help_topics() -> list[dict[str, str]]:
    """Return the paragraphs of Python's built-in help.

    Topics share some paragraphs. Each is returned once, so that a held-out one is never trained on.
    """
    paragraphs = (text.strip() for name in sorted(topics) for text in topics[name].split("\n\n"))
    return [{"text": text} for text in dict.fromkeys(paragraphs) if len(text) > 40]


def library_code() -> list[dict[str, str]]:
    """Return the source of each function and method in a few modules of the standard library."""
    functions = []
    for module in _MODULES:
        source = inspect.getsource(import_module(module))
        lines = source.splitlines()
        for node in ast.parse(source).body:
            for member in node.body if isinstance(node, ast.ClassDef) else [node]:
                if isinstance(member, ast.FunctionDef):
                    functions.append("\n".join(lines[member.lineno - 1 : member.end_lineno]))
    return [{"text": text} for text in dict.fromkeys(functions)]


def additions() -> list[dict[str, str]]:
    """Return every sum of two numbers below 60, as a prompt and a completion."""
    return [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(60) for b in range(60)]


def random_letters() -> list[dict[str, str]]:
    """Return random texts, which teach only the alphabet and are too many to memorize."""
    generator = random.Random(0)
    texts = ("".join(generator.choices(string.ascii_lowercase, k=127)) for _ in range(10_000))
    return [{"text": text} for text in texts]
