"""From recipes and a grid, or a list of points, to the variants that a sweep evaluates."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple, cast

import numpy as np

from rpl_jax.core.arguments import require_integer
from rpl_jax.core.config import Config
from rpl_jax.encoders.hidden_states import Layers
from rpl_jax.ensemble.members import Seeds, resolve_seeds
from rpl_jax.errors import InputError
from rpl_jax.recipes import Cosine, Recipe

# Settings that change the enrolment, and so apply to the baseline too.
DATA_SETTINGS = ("shots", "negative_speakers")

Recipes = Recipe | str | Sequence[Recipe | str] | Mapping[str, Recipe | str]
Point = Mapping[str, object]
Grid = Mapping[str, Sequence[object] | np.ndarray] | Sequence[Point]


class Variant(NamedTuple):
    """A method with one value of each setting that has an effect on it.

    `seeds` and `layers` are None unless the grid sets them.
    """

    method: str
    settings: dict[str, object]
    recipe: Recipe
    seeds: list[int] | None = None
    layers: Layers | None = None

    @property
    def setting_columns(self) -> dict[str, str | float]:
        """The settings as a row holds them: numbers and text unchanged, anything else as a repr."""
        return {
            name: value if isinstance(value, str | int | float) else repr(value)
            for name, value in self.settings.items()
        }

    @property
    def is_trained(self) -> bool:
        return _is_trained(self.recipe)

    @property
    def title(self) -> str:
        assignments = [f"{name}={value}" for name, value in self.setting_columns.items()]
        return ", ".join([self.method, *assignments])

    @property
    def data_settings(self) -> dict[str, int]:
        """The settings that are arguments of `Split.fewer`."""
        return {
            name: cast(int, value) for name, value in self.settings.items() if name in DATA_SETTINGS
        }


def expand_grid(grid: Grid | None) -> list[Point]:
    """Return every combination of the values in `grid`, or its points if it is a list."""
    if grid is None:
        return [{}]
    if isinstance(grid, Mapping):
        value_lists = [_list_values(name, values) for name, values in grid.items()]
        return [dict(zip(grid, values, strict=True)) for values in product(*value_lists)]
    points = list(grid)
    if not points or not all(isinstance(point, Mapping) for point in points):
        raise InputError(
            "grid must be a dict of the values to try for each setting, or a list of dicts, not "
            f"{grid!r}"
        )
    return [{name: _to_python(value) for name, value in point.items()} for point in points]


def list_settings(points: list[Point]) -> tuple[str, ...]:
    """Return the names that any of `points` sets, in order of first use."""
    return tuple(dict.fromkeys(name for point in points for name in point))


def build_variants(recipes: Recipes, points: list[Point]) -> list[Variant]:
    """Return the distinct variants of cosine and each of `recipes` at each of `points`."""
    recipes_by_method = _name_recipes(recipes)
    # A field of a user's recipe takes precedence over the sweep's setting of the same name.
    sweep_names = {
        name
        for name in ("seeds", "layers")
        if not any(recipe.has_path(name) for recipe in recipes_by_method.values())
    }
    existing_names = {*DATA_SETTINGS, *sweep_names}
    variants: dict[str, Variant] = {}
    for (method, recipe), point in product(recipes_by_method.items(), points):
        changes, unused_fields = _find_recipe_changes(recipe, point)
        existing_names.update(changes)
        changes = {
            name: value
            for name, value in changes.items()
            if _get_field_name(name) not in unused_fields
        }
        applied_names = point.keys() & sweep_names
        if not _is_trained(recipe):
            applied_names.discard("seeds")
        settings = {
            name: value
            for name, value in point.items()
            if name in changes or name in applied_names or name in DATA_SETTINGS
        }
        variant = Variant(method, settings, recipe.replace(**changes))
        if "seeds" in applied_names:
            variant = variant._replace(seeds=resolve_seeds(cast(Seeds, point["seeds"])).tolist())
        if "layers" in applied_names:
            variant = variant._replace(layers=_resolve_layers(point["layers"]))
        _check_same_settings(variants.setdefault(variant.title, variant), variant)

    used_names = {name for variant in variants.values() for name in variant.settings}
    methods = ", ".join(recipes_by_method)
    for name in list_settings(points):
        if name not in existing_names:
            raise InputError(f"none of {methods} has a setting {name!r}")
        if name not in used_names:
            raise InputError(f"{name} has no effect on {methods}, given their other settings")
    return list(variants.values())


def check_settings_are_used(variants: list[Variant]) -> None:
    """Raise an InputError if a recipe sets a field that has no effect in any of its `variants`."""
    recipes_by_method: dict[str, list[Recipe]] = {}
    for variant in variants:
        recipes_by_method.setdefault(variant.method, []).append(variant.recipe)
    for recipes in recipes_by_method.values():
        never_used = set.intersection(*(recipe.unused_settings() for recipe in recipes))
        field_names = {field.name for field in dataclasses.fields(recipes[0])}
        recipes[0].check_settings_are_used(allowed=field_names - never_used)


def list_layer_sets(variants: list[Variant]) -> list[Layers]:
    """Return the distinct `layers` of `variants`."""
    return list(dict.fromkeys(variant.layers for variant in variants if variant.layers))


def _is_trained(recipe: Recipe) -> bool:
    return type(recipe).job is not Recipe.job


def _resolve_layers(value: object) -> Layers:
    """Convert a value of the setting `layers`, which is one index or a list of them."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str) and len(value) > 0
    indices = cast(Sequence[object], value) if is_list else [value]
    return tuple(require_integer("each of layers", index, minimum=0) for index in indices)


def _find_recipe_changes(recipe: Recipe, point: Point) -> tuple[dict[str, object], set[str]]:
    """Return the settings of `point` that `recipe` has, and the fields that are then unused."""
    changes = {}
    for name in sorted(point):  # So that `loss` is set before `loss.margin`.
        if recipe.has_path(name):
            changes[name] = point[name]
            recipe = recipe.replace(**{name: point[name]})
    return changes, recipe.unused_settings()


def _get_field_name(path: str) -> str:
    """Return the recipe's field in a `path` such as `loss.margin` or `loss__margin`."""
    return path.replace("__", ".").split(".")[0]


def _check_same_settings(first: Variant, second: Variant) -> None:
    """Raise an InputError if two variants with the same title hold different `Config` values."""
    for name, value in second.settings.items():
        if isinstance(first.settings[name], Config) and first.settings[name] != value:
            raise InputError(
                f"two values of {name} have the same repr in {second.title!r}; map a name to each "
                "recipe instead"
            )


def _name_recipes(recipes: Recipes) -> dict[str, Recipe]:
    """Return cosine and each of `recipes` by its method name."""
    if isinstance(recipes, Mapping):
        named_recipes = [(str(name), Recipe.of(recipe)) for name, recipe in recipes.items()]
    else:
        recipe_list = [recipes] if isinstance(recipes, Recipe | str) else recipes
        named_recipes = [
            (recipe.to_dict()["name"], recipe) for recipe in map(Recipe.of, recipe_list)
        ]
    recipes_by_method: dict[str, Recipe] = {Cosine.name: Cosine()}
    for name, recipe in named_recipes:
        if recipes_by_method.setdefault(name, recipe) != recipe:
            raise InputError(f"two recipes are called {name!r}; map a distinct name to each")
    return recipes_by_method


def _list_values(name: str, values: object) -> list[object]:
    sequence = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(sequence, Sequence) or isinstance(sequence, str) or not sequence:
        raise InputError(f"{name}: needs a list of values to try, not {values!r}")
    return [_to_python(value) for value in sequence]


def _to_python(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
