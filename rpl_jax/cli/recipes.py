"""The `rpl recipes` command."""

import json
from collections.abc import Iterator, Mapping

import click

import rpl_jax


@click.command("recipes")
def list_recipes() -> None:
    """List the recipes, with the fields that --set overrides."""
    recipes = rpl_jax.recipes
    for name, recipe_class in recipes.Recipe.registry.items():
        summary = (recipe_class.__doc__ or "").partition("\n")[0]
        default_marker = " (default)" if name == recipes.DEFAULT_RECIPE else ""
        click.echo(f"{name}{default_marker}: {summary}")
        for assignment in _format_assignments(recipe_class().to_dict()):
            click.echo(f"    {assignment}")
    click.echo(f"\nLosses: {', '.join(rpl_jax.losses.Loss.registry)}")
    for base_class in (recipes.Sampler, recipes.Selection, recipes.Fusion):
        click.echo(f"{base_class.__name__}s: {', '.join(base_class.registry)}")


def _format_assignments(settings: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield each field of `settings`, recursively, in the FIELD=VALUE form that `--set` takes."""
    for field, value in settings.items():
        if isinstance(value, dict):
            yield f"{prefix}{field}={value['name']}"
            yield from _format_assignments(value, f"{prefix}{field}.")
        elif field != "name":
            yield f"{prefix}{field}={json.dumps(value, separators=(',', ':'))}"
