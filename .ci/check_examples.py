"""Type-check the Python examples of the manual with Pyright.

    python .ci/check_examples.py [PYRIGHT_ARGUMENT...]

The `python` blocks of one page form one file, in which each line keeps its line number. Imports
resolve in this checkout and in the environment of the interpreter that runs this script.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_source(markdown: str) -> str:
    """Return the Python blocks of `markdown`, with a blank line in place of every other line."""
    source = ""
    for block in PYTHON_BLOCK.finditer(markdown):
        first_line_index = markdown.count("\n", 0, block.start(1))
        source += "\n" * (first_line_index - source.count("\n")) + block[1]
    return source


def check_examples(pyright_arguments: list[str]) -> int:
    """Run Pyright on the examples, and return its exit status. A warning is a failure too."""
    pyright = shutil.which("pyright", path=Path(sys.executable).parent) or shutil.which("pyright")
    if pyright is None:
        sys.exit(f"pyright is neither beside {sys.executable} nor on PATH; run pip install pyright")
    with tempfile.TemporaryDirectory() as project_directory:
        for page in PAGES:
            if source := extract_source(page.read_text("utf-8")):
                # The suffix keeps a page from shadowing a module of the same name.
                Path(project_directory, f"{page.stem}_md.py").write_text(source, "utf-8")
        config = json.dumps({"extraPaths": [str(ROOT)]})
        Path(project_directory, "pyrightconfig.json").write_text(config, "utf-8")
        command = [pyright, "--warnings", "--pythonpath", sys.executable, *pyright_arguments]
        return subprocess.run(command, cwd=project_directory, check=False).returncode


if __name__ == "__main__":
    sys.exit(check_examples(sys.argv[1:]))
