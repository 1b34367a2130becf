"""Run the paper's experiment on the anchor count, comparing each count with the first."""

import click

import rpl_jax


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option(
    "--anchors",
    multiple=True,
    default=(0, 10, 50, 200),
    show_default=True,
    help="An anchor count to measure. Repeatable.",
)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each count and split.")
@click.option("--save", metavar="DIRECTORY", help="Store results here, and resume from them.")
@rpl_jax.splits_options
def main(
    read_splits: rpl_jax.ReadSplits, anchors: tuple[int, ...], seeds: int, save: str | None
) -> None:
    results = rpl_jax.sweep(read_splits(), "paper", {"anchors": anchors}, seeds=seeds, folder=save)
    print(results.against(method="paper", anchors=anchors[0]))


if __name__ == "__main__":
    main()
