"""Compare cosine scoring with the Transformer classifier under SpeakerRPL v2's open-set loss.

DIRECTORY contains `enroll`, `negatives` and `test`, as `rpl prepare` writes them. Figures are
percentages.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import click

import rpl_jax

if TYPE_CHECKING:
    from option_types import InputOptions

METRICS = ("accuracy", "oscr", "false_accepts", "misses")


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("directory", type=Path)
@click.option("--seeds", default=30, show_default=True, help="Candidates for each row.")
@rpl_jax.input_options(numbered=False)
def main(directory: Path, seeds: int, **options: Unpack["InputOptions"]) -> None:
    targets, negatives, test = (
        rpl_jax.embed(directory / subset, frames=True, **options)
        for subset in ("enroll", "negatives", "test")
    )
    recipe = rpl_jax.recipes.Transformer(loss="speaker_rpl_v2")
    model_without_negatives = rpl_jax.enroll(targets, recipe=recipe, seeds=seeds)
    models = {
        "speaker_rpl_v2": model_without_negatives,
        "with negatives": rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=seeds),
        "cosine": model_without_negatives.cosine_baseline(),
    }
    rows = [["method", *METRICS]]
    for method, model in models.items():
        metrics = model.evaluate(test)
        rows.append([method, *(f"{100 * metrics[name]:.1f}" for name in METRICS)])
    print(rpl_jax.table_text(rows))


if __name__ == "__main__":
    main()
