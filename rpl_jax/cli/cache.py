"""The `rpl cache` command."""

import click


@click.command("cache")
@click.option(
    "--limit",
    "limit_gigabytes",
    type=click.FloatRange(0, 1e6),
    metavar="GB",
    help="Set the size limit.",
)
@click.option("--clear", is_flag=True, help="Remove all cached features and compiled programs.")
def manage_cache(limit_gigabytes: float | None, clear: bool) -> None:
    """Show, limit or clear the feature cache."""
    from rpl_jax.core.compilation_cache import clear_compilation_cache
    from rpl_jax.encoders.feature_cache import FeatureCache

    with FeatureCache() as feature_cache:
        if clear:
            feature_cache.clear()
            clear_compilation_cache()
        if limit_gigabytes is not None:
            feature_cache.set_limit(int(limit_gigabytes * 1e9))
        usage = feature_cache.get_usage()
    click.echo(usage["directory"])
    click.echo(
        f"{usage['entries']} entries, {usage['bytes'] / 1e6:.1f} MB of {usage['limit'] / 1e9:g} GB"
    )
