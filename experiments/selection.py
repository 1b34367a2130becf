"""Run the paper's experiment on selection: candidates' OSCR against their eigenvalue variances."""

from pathlib import Path

import click
from scipy.stats import spearmanr

import rpl_jax


def format_correlations(results: rpl_jax.Results) -> str:
    """Tabulate each variance's rank correlation with OSCR, which selection assumes is negative."""
    candidates = [row for row in results.rows if row["seed"] is not None]
    split_indices = sorted({row["split"] for row in candidates})
    splits = [[row for row in candidates if row["split"] == index] for index in split_indices]
    table = [("criterion", "rank correlation with OSCR")]
    criteria = [name for name in candidates[0] if name.endswith("_variance")]
    for name in criteria:
        correlations = [
            spearmanr([(row[name], row["oscr"]) for row in rows]).statistic for rows in splits
        ]
        table.append((name, rpl_jax.interval_text(*rpl_jax.mean_and_interval(correlations))))
    return rpl_jax.table_text(table)


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.option("--seeds", type=click.IntRange(3), default=30, show_default=True, help="Candidates.")
@click.option("--report", type=Path, help="Write an HTML page with the first split's plots.")
@click.option("--save", metavar="DIRECTORY", help="Store results here, and resume from them.")
@rpl_jax.splits_options
def main(
    read_splits: rpl_jax.ReadSplits, seeds: int, report: Path | None, save: str | None
) -> None:
    if report and report.exists():
        raise click.UsageError(f"{report}: already exists")
    results = rpl_jax.sweep(read_splits(), "paper", seeds=seeds, folder=save)
    print(results.against(method="paper", stage="fused"))
    if results.rows[0]["oscr"] is None:
        raise click.ClickException("OSCR needs unknown voices among the test clips")
    print(f"\n{format_correlations(results)}")
    if report:
        results.write_report(report)


if __name__ == "__main__":
    main()
