"""Run the worked examples in experiments/examples."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import standins
from voices import write_speaker_directory

import rpl_jax

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "experiments/examples"
LOSS_CHANGE = r"from (?P<initial_loss>[\d.]+) to (?P<final_loss>[\d.]+)"
EXPECTED_OUTPUT = {
    "contrastive_loss": rf"contrastive: {LOSS_CHANGE}\nmargin: .*\nEER \d",
    "batch_norm_adapter": r"best steps: \[[\d ]+\] of \d+\nEER \d",
    "distill_and_export": r"distilled: open-set error \d.*exported: (\d+) of \1 decisions match",
    "fusion_rule": r"cautious +selected +\d.*greedy +selected +\d",
    "digits_ensemble": r"median member: 0\.9\d+\nensemble: 0\.9[6-9]",
    "successive_halving": r"best rate: [\d.]+ error: 0\.\d+",
    "population_based_training": r"best rate: [\d.]+ error: 0\.\d+",
    "new_recipe": r"prototypical +fused +\d",
    "random_search": r"best: robust \{'learning_rate': 0\.\d+, 'logit_scale': .*test: \d",
    "tune_last_layer": rf"loss: {LOSS_CHANGE}\ncosine: EER \d.*tuned: EER \d",
}


def check_one_network(example, by_hand):
    """Check that the last member predicts as if it had been trained alone on the same batches."""
    index = 199
    init_key, plan_key, _ = jax.random.split(jax.random.key(index), 3)
    batches = example["job"].batches
    plan, _ = jax.jit(batches.draw_plan)(plan_key, example["members"].row_weights[index])
    train_and_predict = jax.jit(by_hand["train_and_predict"])
    expected = train_and_predict(init_key, example["rates"][index], plan[: batches.steps])
    np.testing.assert_allclose(example["probabilities"][index], expected, atol=0.02)


def check_search_result(example, by_hand):
    for name in "learning_rate", "validation":
        assert example["best"][name] == pytest.approx(float(by_hand["best"][name]), rel=1e-3)


HAND_WRITTEN_CHECKS = {
    "digits_ensemble": check_one_network,
    "successive_halving": check_search_result,
    "population_based_training": check_search_result,
}


def write_inputs(example, directory):
    """Write the input files of `example` to `directory`, and return its arguments."""
    if example == "tune_last_layer":
        clips = write_speaker_directory(directory / "clips")
        return [clips, clips, standins.write_speaker_checkpoint(directory, "campplus")]
    _, _, corpus = rpl_jax.simulated_speakers(dimension=24, test_clips=12)
    rpl_jax.write_table(corpus, directory / "corpus.npz")
    return ["corpus.npz"]


@pytest.mark.parametrize(
    "script", sorted(EXAMPLES_DIRECTORY.glob("*.py")), ids=lambda script: script.stem
)
def test_example_prints_expected_output(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = write_inputs(script.stem, tmp_path)
    monkeypatch.setattr("sys.argv", [script.name, *map(str, arguments)])
    variables = runpy.run_path(str(script), run_name="__main__")
    output = capsys.readouterr().out
    match = re.search(EXPECTED_OUTPUT[script.stem], output, re.S)
    assert match, output
    if "final_loss" in match.groupdict():
        assert float(match["final_loss"]) < float(match["initial_loss"])
    if script.stem in HAND_WRITTEN_CHECKS:
        by_hand = runpy.run_path(str(Path(__file__).with_name("by_hand") / script.name))
        HAND_WRITTEN_CHECKS[script.stem](variables, by_hand)
