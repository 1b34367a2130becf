"""Measure the audit's false alarms on correct enrolments, and its recall of injected errors.

Each SOURCE is a task, whose splits are used, or a directory with `enroll` and `test` audio. Two
errors are injected: an impostor's test clip is added to a target's clips, and a target's test clips
are enrolled under a second name. With --codec, two clips of each speaker in a directory also pass
through a telephone codec. The last two columns describe mixed enrolments, each of five speakers
with four random test clips: how many speakers are lost, and how often a second name is reported.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click
import numpy as np
from telephone import apply_codec

import rpl_jax
from rpl_jax import Clips, Finding, Table

if TYPE_CHECKING:
    from option_types import InputOptions

HEADER = ["source", "true clips", "left out", "false second names", "planted"]
HEADER += ["impostors found", "second names found", "mixed: lost", "mixed: second name"]
INJECTIONS_PER_SOURCE = 200
MIXED_ENROLMENTS_PER_SOURCE = 1000
MIXED_SPEAKER_COUNT = 5
MIXED_CLIP_COUNT = 4


def read_enrolments(
    source: str, codec: str | None, options: "InputOptions"
) -> Iterator[tuple[Table, Table]]:
    """Yield the targets and the test clips of each split of `source`."""
    if Path(source).is_file():
        for split in rpl_jax.as_splits(source):
            yield split.targets, split.test
        return
    clips = rpl_jax.as_clips(Path(source, "enroll"))
    targets: Clips | list[Clips] = clips
    if codec:
        _, first_rows = np.unique(clips.require_speakers(), return_index=True)
        is_encoded = np.isin(np.arange(len(clips)), np.concatenate([first_rows, first_rows + 1]))
        targets = [clips[~is_encoded], apply_codec(codec, clips[is_encoded])]
    yield rpl_jax.embed(targets, **options), rpl_jax.embed(Path(source, "test"), **options)


def run_audit(*tables: Table) -> tuple[int, tuple[Finding, ...]]:
    """Enrol `tables`, and return the number of clips that the audit keeps and its findings."""
    model = rpl_jax.enroll(list(tables), recipe="cosine", audit=True)
    return len(model.enrolment.targets), model.findings


def relabel_clips(table: Table, speaker: str) -> Table:
    """Return `table` with every clip assigned to `speaker` under a new id."""
    ids = [f"injected-{row}" for row in range(len(table))]
    return table.replace(speakers=[speaker] * len(table), ids=ids)


def inject_errors(
    targets: Table, test: Table, speaker: str, random: np.random.Generator
) -> tuple[bool, bool]:
    """Return whether the audit detects an impostor's clip and a second name for `speaker`."""
    test_speakers = test.require_speakers()
    impostor_rows = np.flatnonzero(~np.isin(test_speakers, targets.require_speakers()))
    impostor_clip = relabel_clips(test[random.choice(impostor_rows)], speaker)
    _, impostor_findings = run_audit(targets, impostor_clip)

    second_name = f"{speaker} again"
    speaker_rows = random.permutation(np.flatnonzero(test_speakers == speaker))[:5]
    _, second_name_findings = run_audit(targets, relabel_clips(test[speaker_rows], second_name))
    return (
        Finding("other_voice", speaker, "injected-0") in impostor_findings,
        Finding("same_voice", speaker, None, second_name) in second_name_findings,
    )


def audit_mixed_enrolment(test: Table, random: np.random.Generator) -> tuple[int, bool]:
    """Enrol random clips of `test`. Return the lost speakers' count and if an alias is reported."""
    names, clip_counts = np.unique(test.require_speakers(), return_counts=True)
    speakers = random.permutation(names[clip_counts >= MIXED_CLIP_COUNT])[:MIXED_SPEAKER_COUNT]
    rows = [
        random.permutation(np.flatnonzero(test.speakers == speaker))[:MIXED_CLIP_COUNT]
        for speaker in speakers
    ]
    model = rpl_jax.enroll(test[np.concatenate(rows)], recipe="cosine", audit=True)
    has_alias = any(finding.kind == "same_voice" for finding in model.findings)
    return len(speakers) - len(model.speakers), has_alias


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.option("--codec", help="A codec of telephone.py.")
@rpl_jax.input_options(numbered=False)
def main(sources: tuple[str, ...], codec: str | None, **options: Unpack["InputOptions"]) -> None:
    warnings.simplefilter("ignore", rpl_jax.RplWarning)
    rows = [HEADER]
    for source in sources:
        random = np.random.default_rng(0)
        splits = list(read_enrolments(source, codec, options))
        counts = []
        detections = []
        for targets, test in splits:
            kept_count, findings = run_audit(targets)
            same_voice_count = sum(finding.kind == "same_voice" for finding in findings)
            counts.append([len(targets), len(targets) - kept_count, same_voice_count])
            speakers = np.unique(targets.require_speakers())
            for speaker in np.resize(speakers, INJECTIONS_PER_SOURCE // len(splits)).tolist():
                detections.append(inject_errors(targets, test, speaker, random))
        totals = [str(total) for total in np.sum(counts, axis=0)]
        recalls = [f"{recall:.1%}" for recall in np.mean(detections, axis=0)]
        mixed_results = [
            audit_mixed_enrolment(test, random)
            for _, test in splits
            for _ in range(MIXED_ENROLMENTS_PER_SOURCE // len(splits))
        ]
        lost_count, alias_count = np.sum(mixed_results, axis=0)
        mixed_cells = [str(lost_count), f"{alias_count / len(mixed_results):.1%}"]
        rows.append([Path(source).stem, *totals, str(len(detections)), *recalls, *mixed_cells])
    print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
