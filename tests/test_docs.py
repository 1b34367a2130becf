"""Run the `python` and `sh` examples of the current manual and of every released one."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import standins
from click.testing import CliRunner
from voices import save_audio, synthesize_voice

import rpl_jax
from rpl_jax.cli.identify import CLAIM_REJECTED_STATUS
from rpl_jax.cli.main import main
from rpl_jax.encoders.nets.campplus import CamPlusPlus
from rpl_jax.encoders.weights import hugging_face
from rpl_jax.encoders.weights.checkpoints import Checkpoint, Published

ROOT = Path(__file__).parents[1]
CURRENT_PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED_PAGES = sorted((ROOT / "tests/stored").glob("manual-*/*.md"), reverse=True)
SPEAKER_DIRECTORIES = [
    "speakers/ann",
    "speakers/bo",
    "speakers/di",
    "others/eve",
    "others/flo",
    "test/ann",
    "test/bo",
    "test/gus",
    "test/hal",
    "new-person",
]
OUTPUT_FLAGS = ("-o", "--scores", "--csv", "--report", "--rttm", "--plot")


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    return {
        "campplus": standins.write_speaker_checkpoint(directory, "campplus", seed=1),
        "hub": standins.write_wav2vec2_checkpoint(directory / "wavlm", num_hidden_layers=6),
    }


@pytest.fixture
def mock_downloads(monkeypatch, checkpoints):
    """Replace every download with a stand-in checkpoint."""
    monkeypatch.setattr(
        Published,
        "_fetch_from_modelscope",
        lambda source: Checkpoint.from_files([checkpoints["campplus"]]),
    )
    hub = checkpoints["hub"]
    monkeypatch.setattr(
        hugging_face, "fetch_hub_files", lambda fetch, repo, files, revision: iter([hub / files[0]])
    )
    monkeypatch.setattr(hugging_face, "fetch_optional_file", lambda *arguments: False)


@pytest.fixture
def reduced_workload(monkeypatch):
    """Lower the largest costs of the examples without editing them."""
    # With one row length, CAM++ does not compile again for each amount of audio.
    monkeypatch.setattr(CamPlusPlus, "row_lengths", (512,))
    monkeypatch.setattr(CamPlusPlus, "row_step", 512)
    # The examples train hundreds of seeds of these recipes, whose accuracy tests/recipes checks.
    monkeypatch.setitem(rpl_jax.recipes.Robust.__init__.__kwdefaults__, "steps", 4)
    monkeypatch.setitem(rpl_jax.recipes.Transformer.__init__.__kwdefaults__, "steps", 10)
    # One layer has an eighth of the default adapter's weights, and the same output width.
    adapter = rpl_jax.MLP(widths=rpl_jax.MLP().widths[-1:])
    monkeypatch.setitem(rpl_jax.recipes.Paper.__init__.__kwdefaults__, "adapter", adapter)
    monkeypatch.setattr("rpl_jax.research.benchmarking.MAX_WARM_RUNS", 1)
    with standins.patch_campplus_depth():
        yield


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Change to a directory that holds the files that the examples read."""
    monkeypatch.chdir(tmp_path)
    tables = rpl_jax.simulated_speakers(negatives=10, test_clips=10)
    for name, table in zip(("targets", "negatives", "test"), tables, strict=True):
        rpl_jax.write_table(table, f"{name}.npz")
    for seed, directory in enumerate(map(Path, SPEAKER_DIRECTORIES)):
        directory.mkdir(parents=True)
        for clip_index in range(2):
            save_audio(directory / f"{clip_index}.wav", synthesize_voice(seed, clip_index))
    save_audio(Path("clip.wav"), synthesize_voice(0, 2))


def read_examples(page):
    """Return the language and the code of each runnable block of `page`."""
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def select_distinct_pages(pages):
    """Return the `pages` whose examples are not consecutive examples of a preceding page.

    Comments are ignored. A page's examples share state, so a page is run whole or not at all.
    """
    code_by_page = {}
    for page in pages:
        blocks = [re.sub(r"(?m)(^|  )# .*", "", code) for _, code in read_examples(page)]
        page_code = "```".join(["", *blocks, ""])
        if blocks and not any(page_code in code for code in code_by_page.values()):
            code_by_page[page] = page_code
    return list(code_by_page)


def make_checked_print(code):
    """Return a `print` that fails on NaN, and on output that contradicts its comment in `code`."""

    def check_output(*values):
        line = code.splitlines()[sys._getframe(1).f_lineno - 1]
        comment = line.partition("  # ")[2]
        output = " ".join(map(str, values))
        assert output
        assert not re.search(r"\bnan\b", output)
        is_legend = re.fullmatch(r"[\d.]+: [^;]+; [\d.]+: [^;]+", comment)
        expected = re.match(r"([\[(\d][^:]*|\w+_\w+ .*)", comment)
        if expected and not is_legend:
            assert output in re.split(r", or | for ", expected[0])

    return check_output


def run_command(line):
    """Run the `rpl` command `line`, and check its exit status, output and output files."""
    program, *arguments = shlex.split(line, comments=True)
    assert program == "rpl"
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    is_claim_rejected = arguments[0] == "verify" and "rejected" in result.stdout
    expected_status = CLAIM_REJECTED_STATUS if is_claim_rejected else 0
    assert result.exit_code == expected_status, f"{line}\n{result.output}"
    assert result.stdout
    assert not re.search(r"\bnan\b", result.stdout)
    for flag, path in pairwise(arguments):
        if flag in OUTPUT_FLAGS:
            assert Path(path).exists()


def get_page_id(page):
    return page.name if page in CURRENT_PAGES else f"{page.parent.name}/{page.name}"


# The examples of calibration and of the audit cause these warnings by design.
@pytest.mark.filterwarnings("ignore:.*a rate of 1.00% needs 99:rpl_jax.RplWarning")
@pytest.mark.filterwarnings("ignore:.*clip 116-288045-0004 of '1585':rpl_jax.RplWarning")
@pytest.mark.usefixtures("mock_downloads", "reduced_workload", "example_files")
@pytest.mark.parametrize(
    "page", select_distinct_pages([*CURRENT_PAGES, *RELEASED_PAGES]), ids=get_page_id
)
def test_examples_run_and_print_the_documented_values(page):
    namespace = {}
    for language, code in read_examples(page):
        if language == "python":
            namespace["print"] = make_checked_print(code)
            exec(compile(code, str(page), "exec"), namespace)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)


@pytest.mark.parametrize(
    "page", [*CURRENT_PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for path, anchor in links:
        target_text = (page.parent / (path or page.name)).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.+)", target_text.lower(), re.M)
        anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, f"{path} has no heading for #{anchor}"


@pytest.fixture(scope="module")
def make_api():
    return runpy.run_path(str(ROOT / "docs/make_api.py"))


def test_api_reference_is_up_to_date(tmp_path):
    # A new process sees the classes as defined. Monkeypatching can reorder their members.
    script_path = shutil.copy(ROOT / "docs" / "make_api.py", tmp_path)
    subprocess.run([sys.executable, script_path], check=True)
    expected = (tmp_path / "api.md").read_text("utf-8")
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == expected


def test_api_reference_shows_types_abstract_methods_and_sections(make_api):
    class Scaler:
        """A scaler.

        Attributes:
            factor: The multiplier.
        """

        def __call__(self, table: rpl_jax.Table, limit: "int | None" = None) -> list[Path]:
            """Scale `table`.

            Args:
                table: The input,
                    with a colon: here.

            Returns:
                The paths: all of them.

            Raises:
                InputError: If `limit` is 0.
            """
            raise NotImplementedError

    markdown = "\n".join(make_api["render_object"]("Scaler", Scaler))
    assert "__call__(table: Table, limit: int | None = None) -> list[Path]\n" in markdown
    assert "Subclasses must implement this method." in markdown
    assert "**Attributes**\n\n- `factor`: The multiplier.\n" in markdown
    assert "**Args**\n\n- `table`: The input, with a colon: here.\n" in markdown
    assert "**Returns** The paths: all of them.\n" in markdown
    assert "**Raises**\n\n- `InputError`: If `limit` is 0.\n" in markdown
