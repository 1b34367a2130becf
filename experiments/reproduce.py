"""Run the commands above the manual's tables of results, and check the tables against them.

The commands are the `shell` blocks of each PAGE, by default of the whole manual. They run in
DIRECTORY, and their output is cached in its `output/`, so a second call runs only the remaining
ones. A corpus is downloaded unless DIRECTORY contains a directory or a link of that name.
"""

import hashlib
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import click

import rpl_jax

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "docs" / "results.md"]
# A shell block, and the text up to the next heading or shell block.
SHELL_BLOCK = re.compile(r"^```shell\n(.*?)^```\n(.*?)(?=^#|^```shell|\Z)", re.M | re.S)
TABLE_HEADER = re.compile(r"^\|.*\n\|-.*", re.M)
CELLS_AFTER_FIRST = re.compile(r"^\|[^|]*\|(.*)", re.M)
DECIMAL = re.compile(r"\d+\.\d+")


def run_command(command: str, directory: Path) -> str | None:
    """Return the output of `command` in `directory`, cached if possible, or None if it fails."""
    program, *arguments = shlex.split(command)
    digest = hashlib.sha256(command.encode()).hexdigest()[:12]
    cache_path = directory / "output" / f"{Path(arguments[0]).stem}-{digest}.txt"
    writes_file = "-o" in arguments
    if writes_file and (directory / arguments[arguments.index("-o") + 1]).exists():
        return ""
    if writes_file or not cache_path.exists():
        click.echo(f"$ {command}", err=True)
        if program == "rpl":
            python_arguments = ["-m", "rpl_jax", *arguments]
        else:
            script, *script_arguments = arguments
            python_arguments = [str(ROOT / script), *script_arguments]
        process = subprocess.run(
            [sys.executable, *python_arguments], cwd=directory, stdout=subprocess.PIPE, check=False
        )
        if process.returncode:
            return None
        temporary_path = cache_path.with_suffix(".part")
        temporary_path.write_bytes(f"$ {command}\n".encode() + process.stdout)
        temporary_path.replace(cache_path)
    _, _, output = cache_path.read_text("utf-8").partition("\n")
    return output


def find_unmatched_numbers(text: str, output: str) -> list[str]:
    """Return the decimals that occur more often in the tables of `text` than in `output`."""
    rows = CELLS_AFTER_FIRST.findall(TABLE_HEADER.sub("", text))
    cells = [cell for row in rows for cell in row.split("|") if not re.search("[A-Za-z]", cell)]
    return list(Counter(DECIMAL.findall(" ".join(cells))) - Counter(DECIMAL.findall(output)))


def check_block(commands: list[str], text: str, directory: Path, skip: tuple[str, ...]) -> str:
    """Run `commands`, except those that match `skip`, and return the verdict on `text`."""
    selected = [command for command in commands if not any(pattern in command for pattern in skip)]
    outputs = [run_command(command, directory) for command in selected]
    if None in outputs:
        return f"FAILED: {selected[outputs.index(None)]}"
    if selected != commands:
        return f"not checked, as {len(commands) - len(selected)} commands were skipped"
    unmatched = find_unmatched_numbers(text, " ".join(filter(None, outputs)))
    if unmatched:
        return f"DIFFERS: the manual has {', '.join(unmatched)}"
    has_table = "\n|" in text
    return "matches" if has_table else "done"


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.argument(
    "pages", metavar="[PAGE]...", nargs=-1, type=click.Path(exists=True, path_type=Path)
)
@click.option("--skip", multiple=True, metavar="TEXT", help="Skip commands that contain TEXT.")
def main(directory: Path, pages: tuple[Path, ...], skip: tuple[str, ...]) -> None:
    (directory / "output").mkdir(parents=True, exist_ok=True)
    has_failed = False
    for page in pages or PAGES:
        for block, text in SHELL_BLOCK.findall(page.read_text("utf-8")):
            commands = [" ".join(line.split()) for line in block.replace("\\\n", "").splitlines()]
            verdict = check_block(commands, text, directory, skip)
            has_failed |= verdict.startswith(("FAILED", "DIFFERS"))
            print(f"{page.name}, {commands[0]}\n  {verdict}", flush=True)
    sys.exit(1 if has_failed else 0)


if __name__ == "__main__":
    main()
