"""A cell equals a separate enrolment, and a saved sweep computes only what is new."""

import jax
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from scipy import stats
from voices import write_speaker_directory

import rpl_jax
from rpl_jax import MLP, InputError, RplWarning, sweep
from rpl_jax.ensemble import Batches
from rpl_jax.losses import Softmax
from rpl_jax.recipes import Paper, Robust, Sampler
from rpl_jax.research import cells

pytestmark = pytest.mark.filterwarnings("ignore:.*too few or too alike")
SMALL_RECIPE = Paper(adapter=MLP(widths=(16, 8)), epochs=6, anchors=4)
CORPUS = rpl_jax.simulated_speakers(unknowns=20, test_clips=16, dimension=12)[2]
SPLITS = rpl_jax.as_splits(
    CORPUS, splits=3, targets=3, shots=6, negative_speakers=7, validation=0.4
)


def draw_uniform_plan(rows, shape, key):
    return jax.random.choice(key, rows, shape)


class Uniform(Sampler):
    """A sampler that binds an array that padding would corrupt."""

    def __call__(self, labels, weights, batch_size, steps):
        return Batches(
            Partial(draw_uniform_plan, np.arange(len(labels)), (steps, batch_size)), steps
        )


class Centred(Softmax):
    """A loss that depends on the whole batch and on the whole padded head."""

    def __call__(self, head, z, labels, classes):
        losses = super().__call__(head, z - z.mean(axis=0)[None], labels, classes)
        return losses + (head["weights"] ** 2).mean()


def assert_cells_equal_separate_runs(splits, recipe, points, seeds=3):
    results = sweep(splits, {"tested": recipe}, points, seeds=seeds)
    lines = [(label, variant) for label, variant in results.recipes if label["method"] == "tested"]
    assert lines
    for label, variant in lines:
        counts = {name: label[name] for name in ("shots", "negative_speakers") if name in label}
        for split_index, split in enumerate(splits):
            targets, negatives, test = split.fewer(**counts)
            validation = split.validation if variant.needs_validation else None
            model = rpl_jax.enroll(
                targets, negatives, recipe=variant, seeds=seeds, validation=validation, audit=False
            )
            expected = dict(model.evaluate(test))
            split_label = label | {"split": split_index}
            row = [row for row in results.rows if split_label.items() <= row.items()][-1]
            assert {name: row[name] for name in expected} == pytest.approx(expected, abs=2e-3)


def test_lists_of_unequal_length_are_not_padded():
    assert_cells_equal_separate_runs(SPLITS[:1], SMALL_RECIPE, {"decay_epochs": [[4], [4, 5]]})


@pytest.mark.parametrize("draw", range(4))
def test_any_cell_equals_a_separate_run(draw):
    random = np.random.default_rng(draw)

    def choose_value(*choices):
        return choices[random.integers(len(choices))]

    recipe = choose_value(SMALL_RECIPE, Robust(steps=12, batch_size=16, min_strength=1)).replace(
        sampler=[Uniform(), "epochs", "balanced", "draws"][draw],
        loss=choose_value(Centred(), "speaker_rpl_v2", "am_softmax"),
        average=choose_value(0, 0.8),
        keep_best=choose_value(False, True),
        check_every=5,
        selection=choose_value("eigenvalue", "weighted"),
        fusion=choose_value("mean", "median"),
    )
    points = [
        {"shots": shots, "negative_speakers": count, "learning_rate": random.uniform(0.005, 0.05)}
        for shots, count in [(choose_value(2, 3), choose_value(1, 2)), (6, choose_value(6, 7))]
    ]
    assert_cells_equal_separate_runs(SPLITS[:2], recipe.reset_unused_settings(), points)


def test_a_sweep_over_audio_augments_as_enroll_does(tmp_path):
    directory = write_speaker_directory(tmp_path, list("abcdef"), takes=3)
    (split,) = rpl_jax.as_splits(directory, splits=1, targets=3, shots=2, encoder="logmel")
    row = sweep([split], seeds=2).rows[-1]
    clips = rpl_jax.as_clips(directory)
    targets = clips[np.isin(clips.ids, split.targets.ids)]
    augmented, plain = (
        rpl_jax.enroll(
            targets, split.negatives, encoder="logmel", seeds=2, augment=augment
        ).evaluate(split.test)
        for augment in (None, False)
    )
    assert row["cllr"] == pytest.approx(augmented.cllr, rel=1e-4) != plain.cllr


def test_a_setting_without_effect_is_not_swept():
    with pytest.raises(InputError, match="learning_rate has no effect"):
        sweep(
            SPLITS, SMALL_RECIPE.replace(optimizer=optax.adam(0.01)), {"learning_rate": [0.1, 0.2]}
        )
    grid = {"loss": ["softmax", "speaker_rpl_v2"], "anchors": [0, 4], "loss.radius_weight": [1]}
    lines = [line for line, _ in sweep(SPLITS[:1], SMALL_RECIPE, grid, seeds=1).recipes]
    assert [(line.get("loss"), line.get("anchors")) for line in lines[1:]] == [
        ("softmax", None),
        ("speaker_rpl_v2", 0),
        ("speaker_rpl_v2", 4),
    ]
    with pytest.warns(RplWarning, match="anchors had no effect on paper"):
        sweep(SPLITS[:1], SMALL_RECIPE.replace(loss=Centred()), {"anchors": [0, 4]}, seeds=1)


def test_a_saved_sweep_trains_only_what_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "SCORING_BLOCK_SIZE", 2)
    results = []

    def list_trained_members(split_count, grid, seeds):
        """Run a sweep, and return the split, momentum and seed of each member that it trained."""
        members = []

        def record_batch(batch, label):
            for seed in batch.seeds.tolist():
                members.append((label["split"], label["momentum"], seed))

        options = {"seeds": seeds, "folder": tmp_path, "callback": record_batch}
        results.append(sweep(SPLITS[:split_count], SMALL_RECIPE, grid, **options))
        return sorted(members)

    assert len(list_trained_members(1, {"momentum": [0.9]}, 3)) == 3
    assert list_trained_members(1, {"momentum": [0.9]}, 5) == [(0, 0.9, 3), (0, 0.9, 4)]
    grid = {"momentum": [0.5, 0.9]}
    assert {member[:2] for member in list_trained_members(1, grid, 5)} == {(0, 0.5)}
    assert {member[0] for member in list_trained_members(2, grid, 5)} == {1}
    grid = {
        "momentum": [0.5, 0.9],
        "fusion": ["mean", "median"],
        "selection": ["eigenvalue", "greedy"],
    }
    assert list_trained_members(2, grid, 5) == []
    expected = sweep(SPLITS[:2], SMALL_RECIPE, grid, seeds=5)
    for row, expected_row in zip(results[-1].rows, expected.rows, strict=True):
        assert row == pytest.approx(expected_row, abs=1e-4)
    assert not list(tmp_path.glob("training/*"))


@pytest.fixture(scope="module")
def search_results():
    points = [
        {"learning_rate": rate, "momentum": 0.5 + rate, "weight_decay": rate / 7}
        for rate in (1e-5, 0.003, 0.1)
    ]
    return sweep(SPLITS, SMALL_RECIPE, points, seeds=2)


def test_the_best_line_carries_its_recipe(search_results):
    lines = [
        line for line in search_results.summary() if line["stage"] in ("closed form", "selected")
    ]
    assert search_results.best()["validation_error"] == min(
        line["validation_error"] for line in lines
    )
    assert search_results.best("accuracy")["accuracy"] == max(line["accuracy"] for line in lines)
    best = search_results.replace(
        rows=[row for row in search_results.rows if row["method"] == "paper"]
    ).best()
    assert best["recipe"] == SMALL_RECIPE.replace(**best["settings"])
    assert best["settings"]["learning_rate"] > 1e-5


def test_p_values_are_paired_and_corrected(search_results):
    def compute_split_eers(line):
        rows = [
            row
            for row in search_results.rows
            if all(row[name] == line[name] for name in ("method", "learning_rate", "stage"))
        ]
        return np.reshape([row["eer"] for row in rows], (3, -1)).mean(axis=1)

    cosine, *lines = search_results.summary()
    raw = np.array(
        [
            stats.ttest_rel(compute_split_eers(line), compute_split_eers(cosine)).pvalue
            for line in lines
        ]
    )
    holm = np.maximum.accumulate(np.sort(raw) * np.arange(len(raw), 0, -1)).clip(max=1)
    assert [lines[index]["eer_p"] for index in raw.argsort()] == pytest.approx(holm)
    assert holm[0] < 1
    assert cosine["eer_p"] is None


def test_tables_fit_100_columns_and_lose_nothing(search_results):
    printed = str(search_results)
    assert max(map(len, printed.splitlines())) <= 100
    assert all(cell in printed for row in search_results.table() for cell in row)


def test_a_metric_is_plotted_against_a_setting(search_results):
    (axes,) = search_results.replace(settings=("learning_rate",)).plot("learning_rate", "eer").axes
    lines = [line for line in search_results.summary() if line["stage"] == "selected"]
    assert axes.get_xscale() == "log"
    assert axes.lines[1].get_ydata().tolist() == [line["eer"] for line in lines]
    heights = [np.ptp(bar[:, 1]) / 2 for bar in axes.collections[0].get_segments()]
    assert heights == pytest.approx([line["eer_ci"] for line in lines])


def test_validation_shares_no_clip_or_unknown_voice_with_the_test():
    plain = rpl_jax.as_splits(CORPUS, splits=3, targets=3, shots=6, negative_speakers=7)
    for split, (targets, _, test) in zip(SPLITS, plain, strict=True):
        assert sorted([*split.test.ids, *split.validation.ids]) == sorted(test.ids)
        assert set(split.test.speakers) & set(split.validation.speakers) == set(targets.speakers)
        assert len(set(split.validation.speakers)) == 3 + 6


def test_validation_compiles_once_for_all_calls_and_cells():
    table_sets = [
        rpl_jax.simulated_speakers(targets=count, negatives=28, dimension=12, test_clips=clips)
        for count, clips in ((3, 4), (6, 5))
    ]
    splits = [rpl_jax.Split(*tables, validation=tables[2]) for tables in table_sets]
    recipe = rpl_jax.recipes.Robust(steps=4, keep_best=True, check_every=2)
    with rpl_jax.record_programs() as programs:
        rows = rpl_jax.sweep(splits, recipe, seeds=1).rows
    names = [program.name for program in programs]
    assert names.count("init_seed_batch") == names.count("train_step_chunk") == 1
    assert "train_seed_batch" not in names
    for (targets, negatives, test), row in zip(table_sets, rows[2:], strict=True):
        options = {"recipe": recipe, "seeds": 1, "audit": False, "validation": test}
        with rpl_jax.record_programs() as programs:
            model = rpl_jax.enroll(targets, negatives, **options)
            count = len(programs)
            rpl_jax.enroll(targets, negatives, **options)
        assert len(programs) == count
        assert row["eer"] == pytest.approx(model.evaluate(test).eer, abs=1e-4)
