"""Real text that comes with Python itself, and two sources that are made up."""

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
    """Each paragraph once, since topics share some and a held-out one must not be trained on."""
    paragraphs = (text.strip() for name in sorted(topics) for text in topics[name].split("\n\n"))
    return [{"text": text} for text in dict.fromkeys(paragraphs) if len(text) > 40]


def library_code() -> list[dict[str, str]]:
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
    return [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(60) for b in range(60)]


def random_letters() -> list[dict[str, str]]:
    """Nothing to learn but the alphabet, and too many to memorize in the demo."""
    generator = random.Random(0)
    texts = ("".join(generator.choices(string.ascii_lowercase, k=127)) for _ in range(10_000))
    return [{"text": text} for text in texts]
