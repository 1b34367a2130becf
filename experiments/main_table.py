"""Reproduce the paper's main table: direct enrolment, v1, v2 and other losses, by kind of data.

The rows with target augmentation need --augment or --synthetic-targets.
"""

from pathlib import Path

import click

import rpl_jax
from rpl_jax import Split, Table, synthesis
from rpl_jax.recipes import Paper, PaperV1

WITHOUT_NEGATIVES = {"v1": PaperV1(), "v2": Paper()}
WITH_NEGATIVES = {
    "as_norm": "as_norm",
    "whitening": "whitening",
    **{loss: Paper(loss=loss) for loss in ("softmax", "am_softmax", "aam_softmax", "logit_norm")},
    "rpl": Paper(loss="rpl"),
    **WITHOUT_NEGATIVES,
    "v2, no anchors": Paper(anchors=0),
    "v2, no LogitNorm": Paper().replace(loss__central_weight=0),
}


def add_target_clips(split: Split, synthetic: Table) -> Split:
    """Return `split` with the `synthetic` clips that are nearest to its targets enrolled too."""
    selected = synthesis.choose_target_clips(synthetic, split.targets)
    return split.replace(targets=rpl_jax.concatenate([split.targets, selected]))


def augment_targets(split: Split) -> Table:
    """Return the embeddings of augmented copies of the enrolment clips of `split`."""
    targets = split.targets
    if not targets.audio:
        raise rpl_jax.InputError(f"{targets.source}: holds embeddings, but copies need audio")
    copies = synthesis.augment(rpl_jax.Clips(targets.audio, **targets.get_labels()))
    return rpl_jax.as_table(copies, encoder=targets.encoder, cache=split.cache)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each row and split.")
@click.option("--augment", is_flag=True, help="If DATA is audio, add augmented enrolment clips.")
@click.option(
    "--synthetic-targets",
    multiple=True,
    metavar="CLIPS",
    help="Clips cloned from one split's enrolment clips. Pass it once for each split, in order.",
)
@click.option("--synthetic-unknowns", metavar="CLIPS", help="Voices to choose the negatives from.")
@click.option(
    "--save", type=Path, metavar="DIRECTORY", help="Store results here, and resume from them."
)
@rpl_jax.splits_options
def main(
    read_splits: rpl_jax.ReadSplits,
    seeds: int,
    augment: bool,
    synthetic_targets: tuple[str, ...],
    synthetic_unknowns: str | None,
    save: Path | None,
) -> None:
    splits = read_splits()
    encoder = splits[0].targets.encoder
    if synthetic_unknowns:
        voices = rpl_jax.as_table(synthetic_unknowns, encoder=encoder)
        splits = [
            split.replace(negatives=synthesis.choose_unknowns(voices, split.targets))
            for split in splits
        ]
    synthetic = [rpl_jax.as_table(clips, encoder=encoder) for clips in synthetic_targets]
    if augment:
        if synthetic:
            raise click.UsageError("give either --augment or --synthetic-targets")
        synthetic = [augment_targets(split) for split in splits]
    if synthetic and len(synthetic) != len(splits):
        raise click.UsageError(f"give --synthetic-targets once for each of {len(splits)} splits")

    versions = {"real targets": splits}
    if synthetic:
        versions["augmented targets"] = list(map(add_target_clips, splits, synthetic))
    for version, version_splits in versions.items():
        splits_without_negatives = [split.replace(negatives=None) for split in version_splits]
        cases = {"no negatives": (splits_without_negatives, WITHOUT_NEGATIVES)}
        if all(split.negatives for split in version_splits):
            cases["negatives"] = (version_splits, WITH_NEGATIVES)
        for case, (case_splits, recipes) in cases.items():
            title = f"{version}, {case}"
            sweep_directory = save / title if save else None
            results = rpl_jax.sweep(case_splits, recipes, seeds=seeds, folder=sweep_directory)
            print(f"# {title}\n\n{results}\n\n{results.against(method='v2')}\n")


if __name__ == "__main__":
    main()
