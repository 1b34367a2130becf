"""Run the paper's Vox1-O* protocol on a trial list.

Every speaker is enrolled from the left clips of the list, and the right clips are scored.
DATA is VoxCeleb1 test, as extracted or as a table whose ids are the list's clip names. TRIALS is
the list, such as veri_test2.txt. With --unknowns, this is Vox1-O*-open.
"""

from typing import TYPE_CHECKING, Unpack

import click
import numpy as np

import rpl_jax

if TYPE_CHECKING:
    from option_types import InputOptions


def compute_pairwise_eer(table: rpl_jax.Table, trials: rpl_jax.Trials) -> float:
    """Return the EER of the cosine between the two clips of each of `trials`."""
    normalized = table.embeddings / np.linalg.norm(table.embeddings, axis=1, keepdims=True)
    left_rows, right_rows = trials.rows_in(table)
    cosines = np.einsum("ij,ij->i", normalized[left_rows], normalized[right_rows])
    return rpl_jax.metrics.roc_curve(cosines[trials.same], cosines[~trials.same]).eer()


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("data")
@click.argument("trials")
@click.option("--negatives", metavar="NEG", help="Clips of speakers neither enrolled nor tested.")
@click.option("--unknowns", metavar="CLIPS", help="Unknown voices, for the open-set error.")
@click.option(
    "--recipe",
    "recipes",
    multiple=True,
    default=("paper", rpl_jax.recipes.DEFAULT_RECIPE),
    show_default=True,
    help="A recipe to compare with cosine. Repeatable.",
)
@click.option("--seeds", default=30, show_default=True, help="Candidates to train.")
@rpl_jax.input_options(numbered=False)
def main(
    data: str,
    trials: str,
    negatives: str | None,
    unknowns: str | None,
    recipes: tuple[str, ...],
    seeds: int,
    **options: Unpack["InputOptions"],
) -> None:
    def read_table(source: str) -> rpl_jax.Table:
        return rpl_jax.as_table(rpl_jax.read_corpus(source), **options)

    trial_list = rpl_jax.read_trials(trials).one_sided()
    table = read_table(data)
    unknown_table = read_table(unknowns) if unknowns else None
    split = rpl_jax.trial_split(table, trial_list, unknowns=unknown_table)
    split = split.replace(negatives=read_table(negatives) if negatives else None)
    print(
        f"{len(trial_list):,} trials, {len(set(trial_list.left)):,} left clips, "
        f"{len(set(trial_list.right)):,} right clips.\n"
        f"Clip-to-clip cosine: EER {compute_pairwise_eer(table, trial_list):.2%}. "
        "Below, cosine is against each speaker's centroid.\n"
    )
    print(rpl_jax.sweep([split], recipes, seeds=seeds))


if __name__ == "__main__":
    main()
