"""Compare `add`, which does not train a large model again, with a full refit.

The model's first targets are speakers of COHORT. Each split's targets are then added to it.
"""

import click
import numpy as np

import rpl_jax

METRIC_NAMES = ("open_set_error", "eer", "false_accepts", "misses")


def compare_models(split: rpl_jax.Split, cohort: rpl_jax.Table, speaker_count: int) -> np.ndarray:
    """Return the metrics after adding the targets of `split`, and after a refit of the result."""
    tables = [table for table in (split.targets, split.negatives, split.test) if table]
    split_speakers = np.concatenate([table.require_speakers() for table in tables])
    speakers = np.setdiff1d(cohort.require_speakers(), split_speakers)[:speaker_count]
    targets = cohort[np.isin(cohort.require_speakers(), speakers)]
    targets = targets.replace(encoder=split.targets.encoder)
    added = rpl_jax.enroll(targets, split.negatives, audit=False).add(split.targets, audit=False)
    rows = []
    for model in added, added.refit():
        metrics = model.evaluate(split.test)
        is_trained = model.candidates.fingerprint is not None
        rows.append([*(metrics[name] for name in METRIC_NAMES), is_trained])
    return np.array(rows, float)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--cohort", required=True, help="A table of other speakers, from the same encoder.")
@click.option("--cohort-speakers", "speaker_count", default=110, show_default=True)
@rpl_jax.splits_options
def main(read_splits: rpl_jax.ReadSplits, cohort: str, speaker_count: int) -> None:
    table = rpl_jax.as_table(cohort)
    means = np.mean([compare_models(split, table, speaker_count) for split in read_splits()], 0)
    rows = [["model", "open-set error %", "EER %", "false accepts %", "misses %", "trained %"]]
    for name, rates in zip(("add", "refit"), means, strict=True):
        rows.append([name, *(f"{100 * rate:.2f}" for rate in rates)])
    print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
