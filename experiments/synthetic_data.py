"""Reproduce the paper's table of target and unknown augmentation, with locally generated speech.

DATA is audio. Each target gains the three augmented copies of its clips that are nearest to it.
The synthetic unknowns are Piper's voices and six pseudo-speakers of each, selected by the paper's
rule. For clips from GPT-SoVITS, see main_table.py.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import click
from main_table import WITHOUT_NEGATIVES, add_target_clips, augment_targets

import rpl_jax
from rpl_jax import synthesis

VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
HEADER = ["method", "stage", "added data", "EER %", "open-set error %", "Δ open-set error"]


def compute_split_errors(
    results: rpl_jax.Results, method: str, stage: str, split_count: int
) -> list[float]:
    """Return the mean open-set error of `method` at `stage` on each split, in percent."""
    rows = [row for row in results.rows if row["method"] == method and row["stage"] == stage]
    means = []
    for split_index in range(split_count):
        errors = [row["open_set_error"] for row in rows if row["split"] == split_index]
        means.append(100 * sum(errors) / len(errors))
    return means


def format_change(errors: list[float], baselines: list[float]) -> str:
    """Return the mean paired difference of `errors` from `baselines`, with its interval."""
    changes = [error - baseline for error, baseline in zip(errors, baselines, strict=True)]
    return rpl_jax.interval_text(*rpl_jax.mean_and_interval(changes), "+.2f")


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--piper", "voices", multiple=True, default=VOICES, show_default=True)
@click.option(
    "--clips", "clip_count", default=12, show_default=True, help="Clips of each Piper speaker."
)
@click.option("--seeds", default=10, show_default=True, help="Candidates for each row and split.")
@click.option(
    "--save", type=Path, metavar="DIRECTORY", help="Store results here, and resume from them."
)
@rpl_jax.splits_options
def main(
    read_splits: rpl_jax.ReadSplits,
    voices: tuple[str, ...],
    clip_count: int,
    seeds: int,
    save: Path | None,
) -> None:
    real_splits = read_splits()
    piper_clips = rpl_jax.as_clips(
        [synthesis.piper_voices(voice, clips=clip_count) for voice in voices]
    )
    synthetic_clips = [piper_clips, synthesis.pseudo_speakers(piper_clips, 6)]
    pool = rpl_jax.embed(synthetic_clips, encoder=real_splits[0].targets.encoder)
    unknowns = [synthesis.choose_unknowns(pool, split.targets) for split in real_splits]
    augmented_splits = [add_target_clips(split, augment_targets(split)) for split in real_splits]
    no_negatives = [None] * len(real_splits)
    cases: dict[str, tuple[Sequence[rpl_jax.Split], Sequence[rpl_jax.Table | None]]] = {
        "none": (real_splits, no_negatives),
        "target clips": (augmented_splits, no_negatives),
        "synthetic unknowns": (real_splits, unknowns),
        "both": (augmented_splits, unknowns),
        "real negatives": (real_splits, [split.negatives for split in real_splits]),
    }
    row_groups = defaultdict(list)
    baseline_errors: dict[tuple[str, str], list[float]] = {}
    for case, (splits, negatives) in cases.items():
        case_splits = [
            split.replace(negatives=table) for split, table in zip(splits, negatives, strict=True)
        ]
        sweep_directory = save / case if save else None
        results = rpl_jax.sweep(case_splits, WITHOUT_NEGATIVES, seeds=seeds, folder=sweep_directory)
        for line in results.summary():
            method = line["method"]
            stage = line["stage"]
            # Cosine scoring ignores negatives, so its rows would repeat.
            if stage == "selected" or (method == "cosine" and negatives is not no_negatives):
                continue
            errors = compute_split_errors(results, method, stage, line["splits"])
            baselines = baseline_errors.setdefault((method, stage), errors)
            change = "" if case == "none" else format_change(errors, baselines)
            cells = [f"{100 * line[name]:.2f}" for name in ("eer", "open_set_error")]
            row_groups[method, stage].append([method, stage, case, *cells, change])
    counts = [len(set(table.require_speakers())) for table in unknowns]
    print(f"{min(counts)} to {max(counts)} synthetic voices are eligible. Δ is from no added data.")
    rows = [row for group in row_groups.values() for row in group]
    print(rpl_jax.table_text([HEADER, *rows]))


if __name__ == "__main__":
    main()
