import html
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rpl_jax
from rpl_jax import Candidates
from rpl_jax.evaluation import likelihood
from rpl_jax.recipes import Paper
from rpl_jax.research.cells import Cell

EXPERIMENTS_DIRECTORY = Path(__file__).parents[2] / "experiments"
SPEAKERS = ["$x_{$", "王芳", "<script>", "_ann", "=1+1"]
# A batch of more than 16 rows avoids the unrolled CPU kernels, which are slow to compile.
SMALL_SETTINGS = {"adapter": rpl_jax.MLP(widths=(8,)), "epochs": 3, "batch_size": 20}
SMALL_RECIPE = Paper(anchors=4, **SMALL_SETTINGS)


def run_experiment(name, command_line, *extra_arguments, status=0):
    command = runpy.run_path(str(EXPERIMENTS_DIRECTORY / f"{name}.py"))["main"]
    arguments = [*command_line.split(), *map(str, extra_arguments)]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("research")
    tables = rpl_jax.simulated_speakers(negatives=4, unknowns=4, test_clips=8, dimension=12)
    new_names = {f"target-{number}": name for number, name in enumerate(SPEAKERS, 1)}
    targets, negatives, test = (
        table.replace(speakers=[new_names.get(name, name) for name in table.speakers])
        for table in tables
    )
    # Three epochs are too few to separate the speakers, which these tests do not need.
    with pytest.warns(rpl_jax.RplWarning, match="too few or too"):
        model = rpl_jax.enroll(targets, negatives, recipe=SMALL_RECIPE, seeds=3)
    model.save(directory / "model")
    rpl_jax.write_table(negatives, directory / "negatives.npz")
    rpl_jax.write_table(test, directory / "test.npz")
    return directory


@pytest.fixture
def input_files(data_directory, monkeypatch):
    """A working directory that contains `model`, `negatives.npz` and `test.npz`."""
    monkeypatch.chdir(data_directory)


@pytest.fixture
def small_paper_recipes(monkeypatch):
    """Give each variant of the paper's recipe the `SMALL_SETTINGS`, and change nothing else."""
    fit = Candidates.fit

    def shrink_recipe(recipe):
        if not isinstance(recipe, Paper):
            return recipe
        return recipe.replace(**SMALL_SETTINGS)

    def fit_small_recipe(recipe, *arguments, **options):
        return fit(shrink_recipe(recipe), *arguments, **options)

    def create_small_cell(recipe, *arguments):
        return Cell(shrink_recipe(recipe), *arguments)

    monkeypatch.setattr(Candidates, "fit", fit_small_recipe)
    monkeypatch.setattr("rpl_jax.research.sweep_plan.Cell", create_small_cell)


def test_the_report_is_self_contained_and_escapes_names(rpl, input_files, tmp_path):
    report_path = tmp_path / "report.html"
    stdout = rpl("evaluate model test.npz --report", report_path).stdout
    page = report_path.read_text("utf-8")
    assert page.count("<svg") == 9
    printed_cllr = re.search(r"^Cllr +(\S+)", stdout, re.M)[1]
    assert printed_cllr in page
    assert all(f">{html.escape(speaker)}</text>" in page for speaker in SPEAKERS)
    assert not re.search(r"<script|src=|href=\"[^#]|url\([^#]", page)
    assert "already exists" in rpl("evaluate model test.npz --report", report_path, status=1).stderr


def test_score_files_reproduce_the_printed_metrics(rpl, input_files, tmp_path):
    command_line = "evaluate model test.npz --json"
    metrics = json.loads(rpl(command_line, "--scores", tmp_path / "s.txt").stdout)
    rpl(command_line, "--scores", tmp_path / "s.tsv")
    scores = np.loadtxt(tmp_path / "s.txt", usecols=2, encoding="utf-8")
    llrs = np.loadtxt(tmp_path / "s.tsv", usecols=3, skiprows=1, encoding="utf-8")
    is_target = rpl_jax.read_trials(tmp_path / "s.key.txt").same
    assert rpl_jax.metrics.roc_curve(scores[is_target], scores[~is_target]).eer() == metrics["eer"]
    cllr, _ = likelihood.compute_calibration_costs([(llrs, is_target)])
    assert cllr == pytest.approx(metrics["cllr"])
    assert metrics["actual_dcf"] > 0

    key_lines = (tmp_path / "s.key.txt").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "subset").write_text("".join(key_lines[:100]), "utf-8")
    subset_scores = scores[:100]
    subset_mask = is_target[:100]
    curve = rpl_jax.metrics.roc_curve(subset_scores[subset_mask], subset_scores[~subset_mask])
    subset_metrics = json.loads(rpl(command_line, "--trials", tmp_path / "subset").stdout)
    assert subset_metrics["eer"] == curve.eer()

    (tmp_path / "mislabelled").write_text("1 target-1/enrolment-1 target-2/test-1\n")
    result = rpl(command_line, "--trials", tmp_path / "mislabelled", status=1)
    assert "contradicts the speakers" in result.stderr


def test_compare_prints_each_stage_and_cosine(rpl, input_files, tmp_path, small_paper_recipes):
    command_line = "compare test.npz --recipe paper --seeds 3 --splits 2 --vary shots=1,4"
    save_flags = ["--save", tmp_path / "sweep"]
    output_flags = ["--csv", tmp_path / "rows.csv", "--report", tmp_path / "page.html"]
    stdout = rpl(command_line, *save_flags, *output_flags).stdout
    summary = json.loads(rpl(command_line, *save_flags, "--json").stdout)
    expected_stages = ["closed form"] * 2 + ["single seed", "fused", "selected"] * 2
    assert [row["stage"] for row in summary] == expected_stages
    difference = 100 * summary[-1]["eer_difference"]
    interval = 100 * summary[-1]["eer_difference_ci"]
    expected_cell = f"{difference:+.2f} ± {interval:.2f}"
    assert expected_cell in re.search(r"EER %.*?\n\n", stdout, re.S)[0].split("paper")[-1]
    assert expected_cell in (tmp_path / "page.html").read_text("utf-8")
    assert "pass either DATA" in rpl("compare", status=2).stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("selection", r"central_variance +-?\d.*reciprocal_variance +-?\d"),
        ("fusion", r"cosine +\d.*\n1 .*\n2 .*\n3 "),
    ],
    ids=["selection", "fusion"],
)
def test_experiments_run_on_a_table(input_files, small_paper_recipes, name, expected):
    stdout = run_experiment(name, "test.npz --splits 2 --seeds 3").stdout
    assert re.search(expected, stdout, re.S)


def test_the_anchor_count_changes_the_metrics(input_files, small_paper_recipes):
    stdout = run_experiment("anchors", "test.npz --splits 2 --seeds 3").stdout
    metrics_by_anchor_count = dict(re.findall(r"paper +(\d+) +single seed +(.+)", stdout))
    assert "from paper, anchors=0" in stdout
    assert len({metrics_by_anchor_count[count][:40] for count in ("0", "50", "200")}) == 3


def test_the_main_table_accepts_synthetic_data(input_files, tmp_path, small_paper_recipes):
    # With 2 shots, the real and the augmented enrolments pad to one shape and share programs.
    command_line = "test.npz --splits 1 --shots 2 --seeds 1 --synthetic-unknowns negatives.npz"
    (split,) = rpl_jax.as_splits("test.npz", splits=1, shots=2)
    clones = rpl_jax.Table(
        np.concatenate([split.targets.embeddings + offset for offset in (0.1, 0.2, 0.3)]),
        np.tile(split.targets.speakers, 3),
    )
    rpl_jax.write_table(clones, tmp_path / "clones.npz")
    result = run_experiment(
        "main_table", command_line, "--synthetic-targets", tmp_path / "clones.npz"
    )
    assert re.findall(r"# (.+)\n\n.* with (\d+) clips, (\d) negatives", result.stdout) == [
        ("real targets, no negatives", "10", "0"),
        ("real targets, negatives", "10", "4"),
        ("augmented targets, no negatives", "25", "0"),
        ("augmented targets, negatives", "25", "4"),
    ]
    result = run_experiment("main_table", command_line, "--augment", status=1)
    assert "copies need audio" in result.stderr


def test_vox1_o_star(real_data):
    paths = [real_data / "tables" / name for name in ("voxceleb1-test.npz", "veri_test2.txt.gz")]
    stdout = run_experiment("vox1_o", "--recipe cosine", *paths).stdout
    assert "9,198 trials, 1,344 left clips, 3,364 right clips" in stdout
    assert "Clip-to-clip cosine: EER 0.87%" in stdout
    assert re.search(r"cosine +closed form +0\.09 ", stdout)


def test_plots_render_names_literally(input_files, tmp_path):
    outcome = rpl_jax.measure(rpl_jax.load("model"), "test.npz")
    figure = rpl_jax.plots.det_curves({"$x_{$": outcome, "_ann": outcome})
    figure.savefig(tmp_path / "det.png")
    labels = [text.get_text() for text in figure.axes[0].get_legend().get_texts()]
    assert labels == ["$x_{$", "_ann"]
    with pytest.raises(rpl_jax.InputError, match="candidates=True"):
        rpl_jax.plots.loss_curves(outcome)
