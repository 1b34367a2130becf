"""Compare the Transformer classifiers' accuracy with two baselines, by encoder and shot count.

ENROL and TEST contain labelled audio. Test clips of speakers who are not enrolled are excluded.
For each classifier, the table shows the mean and standard deviation over single seeds, and the
accuracy of their fusion. The linear probe and cosine scoring use the mean and standard deviation
over time of the same frames.
"""

import click
import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

import rpl_jax

ENCODERS = ("logmel", "mockingjay", "microsoft/wavlm-base-plus")
RECIPES = ("transformer", "transformer_paper")
HEADER = ("encoder", "shots", RECIPES[0], "fused", RECIPES[1], "fused", "linear probe", "cosine")


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("enrol")
@click.argument("test")
@click.option(
    "--encoder",
    "encoders",
    multiple=True,
    default=ENCODERS,
    show_default=True,
    help="logmel, mockingjay, or a Hugging Face id or directory. Repeatable.",
)
@click.option(
    "--shots",
    multiple=True,
    default=(1, 2, 5),
    show_default=True,
    help="Enrolment clips per speaker. Repeatable.",
)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each row.")
@click.option("--cache/--no-cache", default=None, help="Use the feature cache.  [default: on]")
def main(
    enrol: str,
    test: str,
    encoders: tuple[str, ...],
    shots: tuple[int, ...],
    seeds: int,
    cache: bool | None,
) -> None:
    target_clips = rpl_jax.as_clips(enrol)
    test_clips = rpl_jax.as_clips(test)
    test_clips = test_clips[np.isin(test_clips.require_speakers(), target_clips.require_speakers())]
    rows: list[tuple[str, ...]] = [HEADER]
    skip_messages = []
    for encoder in encoders:
        try:
            rpl_jax.load_encoder(encoder)
        except rpl_jax.InputError as error:
            skip_messages.append(f"{encoder}: not run ({error})")
            continue
        target_table, test_table = (
            rpl_jax.embed(clips, encoder=encoder, frames=True, cache=cache)
            for clips in (target_clips, test_clips)
        )
        split = rpl_jax.Split(target_table, None, test_table)
        for shot_count in shots:
            accuracies = measure_accuracies(split.fewer(shots=shot_count), seeds)
            rows.append((encoder, str(shot_count), *accuracies))
    print(f"Accuracy in percent on {len(test_clips)} clips")
    print(rpl_jax.table_text(rows))
    print("\n".join(skip_messages))


def measure_accuracies(split: rpl_jax.Split, seeds: int) -> list[str]:
    """Return the accuracy cells under `HEADER` for `split`."""
    cells = []
    for recipe in RECIPES:
        model = rpl_jax.enroll(split.targets, recipe=recipe, seeds=seeds)
        test_labels = model.enrolment.columns_of(split.test)
        scores = model.candidate_scores(split.test)
        per_seed = 100 * (scores.argmax(axis=2) == test_labels[None]).mean(axis=1)
        fused = 100 * np.mean(model.candidates.fused(scores).argmax(axis=1) == test_labels)
        cells += [f"{per_seed.mean():.1f} ± {per_seed.std():.1f}", f"{fused:.1f}"]
    train_labels = model.enrolment.columns_of(split.targets)
    predictions = run_linear_probe(split.targets.embeddings, train_labels, split.test.embeddings)
    probe_accuracy = np.mean(predictions == test_labels)
    cosine_accuracy = model.cosine_baseline().evaluate(split.test).accuracy
    return [*cells, f"{100 * probe_accuracy:.1f}", f"{100 * cosine_accuracy:.1f}"]


def run_linear_probe(
    train_rows: np.ndarray, labels: np.ndarray, test_rows: np.ndarray
) -> np.ndarray:
    """Classify `test_rows` by logistic regression, with standardised inputs and unit L2 penalty."""
    mean = train_rows.mean(axis=0)
    deviation = train_rows.std(axis=0).clip(1e-12)
    # Column 0 is a constant input for the intercept, which is not penalised.
    train_inputs, test_inputs = (
        np.insert((rows - mean) / deviation, 0, 1, axis=1) for rows in (train_rows, test_rows)
    )
    input_count = train_inputs.shape[1]
    is_penalised = np.arange(input_count)[:, None] > 0
    class_count = labels.max() + 1
    one_hot = np.eye(class_count)[labels]

    def compute_loss_and_gradient(flat_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat_weights.reshape(input_count, class_count)
        log_probabilities = log_softmax(train_inputs @ weights, axis=1)
        penalised_weights = is_penalised * weights
        loss = np.square(penalised_weights).sum() / 2 - (one_hot * log_probabilities).sum()
        gradient = train_inputs.T @ (np.exp(log_probabilities) - one_hot) + penalised_weights
        return loss, gradient.ravel()

    initial_weights = np.zeros(input_count * class_count)
    solution = minimize(compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B")
    return (test_inputs @ solution.x.reshape(input_count, class_count)).argmax(axis=1)


if __name__ == "__main__":
    main()
