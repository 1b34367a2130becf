"""Measure false accepts and misses at a model's threshold, over random enrolments from each TABLE.

A target is enrolled from one session and tested on its other sessions. A same-sex draw takes its
targets and its impostors from one sex. The negatives are a task's out-of-corpus negatives, or else
a third of the draw's impostors. Figures are percentages, and means over the draws.
"""

import csv
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import TextIO

import click
import numpy as np

import rpl_jax
from rpl_jax import Split, Table

TARGET_COUNTS = (1, 2, 3, 5, 20)
SHOT_COUNTS = (1, 6)
MIN_IMPOSTORS = 4
MAX_NEGATIVE_SPEAKERS = 40
CLIPS_PER_NEGATIVE = 6
# The values of a task's `roles` array.
ENROLL, TEST = 1, 2
# The sessions of RAVDESS are emotions. These two are merged into the enrolment session.
CALM_SESSIONS = ("neutral", "calm")


def read_corpus(path: str) -> tuple[Table, Table | None]:
    """Return the corpus in the task or table at `path`, and any out-of-corpus negatives."""
    table = rpl_jax.as_table(path)
    with np.load(path) as stored:
        if "roles" not in stored:
            return table[~table.without_speech()], None
        roles = stored["roles"]
    speakers = table.require_speakers()
    is_enrolled_or_tested = np.isin(roles, (ENROLL, TEST)).any(axis=0)
    is_in_corpus = np.isin(speakers, speakers[is_enrolled_or_tested])
    external_negatives = None if is_in_corpus.all() else table[~is_in_corpus]
    return table[is_in_corpus], external_negatives


def choose_session(sessions: np.ndarray, shot_count: int, random: np.random.Generator) -> str:
    """Return the session to enrol a speaker from, where `sessions` has one entry for each clip."""
    names, clip_counts = np.unique(sessions, return_counts=True)
    if CALM_SESSIONS[0] in names:
        return CALM_SESSIONS[0]
    return random.choice(names[clip_counts >= min(shot_count, int(clip_counts.max()))])


def draw_splits(
    corpus: Table,
    target_count: int,
    shot_count: int,
    sexes: dict[str, str] | None,
    seed: int,
    mix_sessions: bool,
) -> Iterator[Split]:
    """Yield random splits without negatives indefinitely, or none if there are too few speakers."""
    random = np.random.default_rng([seed, target_count, shot_count])
    speakers = corpus.require_speakers()
    if mix_sessions or corpus.sessions is None:
        sessions = np.full(len(corpus), "")
    else:
        is_calm = np.isin(corpus.sessions, CALM_SESSIONS)
        sessions = np.where(is_calm, CALM_SESSIONS[0], corpus.sessions)
    names = np.unique(speakers)
    speaker_sexes = np.array([sexes[name] if sexes else "" for name in names])
    groups = [names[speaker_sexes == sex] for sex in np.unique(speaker_sexes)]
    groups = [group for group in groups if len(group) >= target_count + MIN_IMPOSTORS]
    if not groups:
        return
    while True:
        group = groups[random.integers(len(groups))]
        enrolled_rows = []
        is_tested = np.isin(speakers, group)
        for target in random.choice(group, target_count, replace=False):
            is_target = speakers == target
            session = choose_session(sessions[is_target], shot_count, random)
            session_rows = np.flatnonzero(is_target & (sessions == session))
            enrolled_rows += random.permutation(session_rows)[:shot_count].tolist()
            has_other_sessions = len(session_rows) < is_target.sum()
            if has_other_sessions:
                is_tested[session_rows] = False
        is_tested[enrolled_rows] = False
        yield Split(corpus[enrolled_rows], None, corpus[is_tested])


def add_negatives(
    split: Split, external_negatives: Table | None, random: np.random.Generator
) -> Split:
    """Return `split` with random negatives, whose speakers are removed from its test clips."""
    test_speakers = split.test.require_speakers()
    is_impostor = ~np.isin(test_speakers, split.targets.require_speakers())
    pool = external_negatives or split.test[is_impostor]
    pool_speakers = pool.require_speakers()
    speakers = random.permutation(np.unique(pool_speakers))
    available_count = len(speakers) if external_negatives else len(speakers) // 3
    speakers = speakers[: min(MAX_NEGATIVE_SPEAKERS, available_count)]
    speaker_rows = [
        random.permutation(np.flatnonzero(pool_speakers == speaker))[:CLIPS_PER_NEGATIVE]
        for speaker in speakers
    ]
    negatives = pool[np.concatenate(speaker_rows)]
    return Split(split.targets, negatives, split.test[~np.isin(test_speakers, speakers)])


def measure_cell(splits: Iterable[Split], seeds: int, compare_eer: bool) -> str:
    """Return the mean false accepts / misses over `splits`, or the mean EER / cosine's EER."""
    rates = []
    for split in splits:
        model = rpl_jax.enroll(split.targets, split.negatives, seeds=seeds)
        metrics = model.evaluate(split.test)
        if compare_eer:
            rates.append([metrics.eer, model.cosine_baseline().evaluate(split.test).eer])
        else:
            rates.append([metrics.false_accepts, metrics.misses])
    if not rates:
        return "n/a"
    means = 100 * np.ma.masked_invalid(np.array(rates, float)).mean(axis=0).filled(np.nan)
    template = "{:.3f} / {:.3f}" if compare_eer else "{:.1f} / {:.0f}"
    return template.format(*means)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True)
@click.option(
    "--sexes", "sexes_file", type=click.File(), required=True, help="A CSV of speaker,sex."
)
@click.option("--draws", "draw_count", default=50, show_default=True, help="Draws for each cell.")
@click.option("--seeds", default=3, show_default=True, help="Candidates for each model.")
@click.option("--seed", default=1, show_default=True, help="Random seed for the draws.")
@click.option("--mix-sessions", is_flag=True, help="Enrol clips of any session.")
@click.option(
    "--matched", "compare_eer", is_flag=True, help="Compare the EER with cosine's instead."
)
def main(
    tables: tuple[str, ...],
    sexes_file: TextIO,
    draw_count: int,
    seeds: int,
    seed: int,
    mix_sessions: bool,
    compare_eer: bool,
) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    speaker_sexes = dict(csv.reader(sexes_file))
    target_counts = (5,) if compare_eer else TARGET_COUNTS
    shot_counts = (6,) if compare_eer else SHOT_COUNTS
    title = "EER / cosine's" if compare_eer else "False accepts / misses"
    print(title, "for", *target_counts, "targets")
    cases = list(product(shot_counts, (None, speaker_sexes), (False, True)))
    for path in tables:
        corpus, external_negatives = read_corpus(path)
        for shot_count, sexes, has_negatives in cases:
            cells = [
                Path(path).stem,
                f"{shot_count} clips",
                "same sex" if sexes else "mixed",
                "negatives" if has_negatives else "no negatives",
            ]
            for target_count in target_counts:
                draws = draw_splits(corpus, target_count, shot_count, sexes, seed, mix_sessions)
                splits: Iterable[Split] = islice(draws, draw_count)
                if has_negatives:
                    random = np.random.default_rng(seed)
                    splits = (add_negatives(split, external_negatives, random) for split in splits)
                cells.append(measure_cell(splits, seeds, compare_eer))
            print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
