"""Write the requests of "Beside lookup" in docs/results.md: `python -m benchmarks.copying_requests FOLDER GSM8K_FILE`.

Their texts are the statements of word problems, and docstrings and functions from this Python's standard library.
Their instructions are model-written. No text or instruction is one of copying.jsonl's.
"""

import ast
import json
import random
import re
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

SIZES = {"train": 900, "choosing": 40}
TEXT_INSTRUCTIONS = (
    "Repeat the following text:",
    "Write this out again, exactly as it is:",
    "Copy the paragraph below:",
    "Reproduce this message word for word:",
    "Proofread this text:",
    "Fix the spelling in this paragraph, without other changes:",
    "Correct the grammar and spelling of the following text:",
    "Check this text for mistakes, and give me the corrected version:",
    "Correct the typos below. Leave everything else as it is.",
    "Replace '{word}' with '{other}' in this text:",
)
CODE_INSTRUCTIONS = (
    "Rename this function to {other}:",
    "Change the name of {name} to {other}, and print all of the code:",
    "Write a docstring for the function below:",
    "Add a short docstring, and return the full code:",
    "Add comments to this code:",
    "Add type hints to this function:",
    "Rename the argument {word} to {other}, and show the result:",
    "Add a parameter called {other} to this function:",
    "Make this function print a message when it starts. Show the whole function.",
)
TEXT_LENGTH = range(130, 300)  # characters
CODE_LENGTH = range(120, 280)


def library_functions() -> Iterator[ast.FunctionDef]:
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
        if path.parent.name not in ("test", "site-packages"):
            yield from (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))


def statements(questions: Path) -> list[str]:
    """Without its question, a word problem is copied and not solved."""
    asked = (json.loads(line)["question"] for line in questions.read_text().splitlines())
    return [" ".join(question.rpartition(". ")[0].split()) + "." for question in asked]


def about_text(text: str, rng: random.Random) -> str:
    word, other = rng.sample(re.findall(r"\w{3,}", text), 2)
    return f"{rng.choice(TEXT_INSTRUCTIONS).format(word=word, other=other)}\n\n{text}"


def about_code(function: ast.FunctionDef, other: str, rng: random.Random) -> str:
    words = {"name": function.name, "word": function.args.args[-1].arg, "other": other}
    return f"{rng.choice(CODE_INSTRUCTIONS).format(**words)}\n\n{ast.unparse(function)}"


def main(folder: Path, questions: Path) -> None:
    rng = random.Random(0)
    docstrings, functions = [], {}
    for function in library_functions():
        if docstring := ast.get_docstring(function):
            docstrings.append(" ".join(docstring.split()))
            del function.body[0]
        if function.args.args and function.name[0] != "_" and len(ast.unparse(function)) in CODE_LENGTH:
            functions[function.name] = function
    quarter = sum(SIZES.values()) // 4
    prompts = []
    for texts in (statements(questions), docstrings):
        fitting = sorted({text for text in texts if len(text) in TEXT_LENGTH})
        prompts += [about_text(text, rng) for text in rng.sample(fitting, quarter)]
    names = list(functions)
    prompts += [about_code(functions[name], rng.choice(names), rng) for name in rng.sample(names, 2 * quarter)]
    rng.shuffle(prompts)
    folder.mkdir(parents=True, exist_ok=True)
    for name, size in SIZES.items():
        lines = [json.dumps({"prompt": prompts.pop()}) + "\n" for _ in range(size)]
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
