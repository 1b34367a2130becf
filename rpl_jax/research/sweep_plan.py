"""From a sweep's arguments to its lines and cells, and from finished lines to `Results`."""

from collections.abc import Collection, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from rpl_jax.data.enrolment import Enrolment
from rpl_jax.encoders.hidden_states import Layers, prefetch_layers
from rpl_jax.errors import InputError
from rpl_jax.evaluation.outcome import TITLES
from rpl_jax.evaluation.results import Results
from rpl_jax.evaluation.rows import Row, order_for_schema_inference, unify_column_types
from rpl_jax.recipes import Cosine, Recipe
from rpl_jax.research.cells import Cell
from rpl_jax.research.layer_splits import change_layers
from rpl_jax.research.splits import Split
from rpl_jax.research.sweep_directory import CallIndex, IndexEntry, LineResult
from rpl_jax.research.variants import Variant, list_layer_sets
from rpl_jax.system.enrollment.assembly import DEFAULT_KINDS, assemble_enrolment
from rpl_jax.system.reader import Reader


class Line(NamedTuple):
    """One variant on one split. Lines that differ in seeds, selection or fusion share a cell."""

    variant: Variant
    split_index: int
    cell: Cell

    @property
    def label(self) -> Row:
        """The columns that identify this line in each of its rows."""
        variant = self.variant
        return {"method": variant.method, **variant.setting_columns, "split": self.split_index}

    def to_entry(self, file_name: str) -> IndexEntry:
        recipe = self.variant.recipe.reset_unused_settings()
        settings = recipe.to_dict() if recipe.is_built_in() else None
        return IndexEntry(self.label, self.variant.title, settings, file_name)


def check_splits(splits: Sequence[object]) -> list[Split]:
    """Return `splits` as `Split`s whose tables can be compared."""
    message = "a sweep needs a list of splits, such as `as_splits` returns"
    if not splits:
        raise InputError(f"{message}, but splits is empty")
    converted_splits = []
    for split in splits:
        if not isinstance(split, Split | tuple):
            raise InputError(f"{message}, but splits holds a {type(split).__name__}")
        converted_splits.append(split if isinstance(split, Split) else Split(*split))
    return [split.comparable() for split in converted_splits]


def plan_lines(variants: list[Variant], splits: list[Split], reader: Reader) -> list[Line]:
    """Return a line for each of `variants` on each of `splits`."""
    layer_sets = list_layer_sets(variants)
    layer_reader = reader.replace(frames=any(variant.recipe.needs_frames for variant in variants))
    splits_by_layers: dict[Layers | None, list[Split]] = {None: splits}
    with prefetch_layers(layer_sets):
        for layers in layer_sets:
            splits_by_layers[layers] = change_layers(splits, layers, layer_reader)

    @cache
    def get_enrolment(split: Split, augment: bool, frames: bool, **counts: int) -> Enrolment:
        split = split.fewer(**counts)
        split_reader = reader.replace(cache=split.cache, frames=frames)
        kinds = DEFAULT_KINDS if augment else ()
        # An audit could leave a target out, and the methods would then have different trials.
        with prefetch_layers(layer_sets):
            enrolment, _ = assemble_enrolment(
                split.targets, split.negatives, split_reader, audit=False, kinds=kinds
            )
        return enrolment.replace(validation=split.validation)

    lines = []
    cells_by_enrolment: dict[Enrolment, list[Cell]] = {}
    for variant, split_index in product(variants, range(len(splits))):
        recipe = variant.recipe
        split = splits_by_layers[variant.layers][split_index]
        enrolment = get_enrolment(
            split, recipe.uses_shifts, recipe.needs_frames, **variant.data_settings
        )
        if recipe.needs_validation:
            enrolment.require_validation()
        training_recipe = recipe.for_training()
        cells = cells_by_enrolment.setdefault(enrolment, [])
        cell = next((cell for cell in cells if cell.recipe == training_recipe), None)
        if cell is None:
            cell = Cell(training_recipe, enrolment, split, reader.effective_precision)
            cells.append(cell)
        lines.append(Line(variant, split_index, cell))
    return lines


def describe_splits(splits: Sequence[Split], seed_counts: Collection[int]) -> str:
    """Return a description of the size of the experiment."""
    split = splits[0]
    target_names = set(split.targets.require_speakers())
    negative_names = set() if split.negatives is None else set(split.negatives.require_speakers())
    unknown_names = set(split.test.require_speakers()) - target_names
    seed_range = " to ".join(map(str, dict.fromkeys([min(seed_counts), max(seed_counts)])))
    return (
        f"Splits: {len(splits)}. Seeds: {seed_range}. The first split has {len(target_names)} "
        f"targets with {len(split.targets):,} clips, {len(negative_names)} negatives, "
        f"{len(unknown_names)} unknown voices and {len(split.test):,} test clips."
    )


def assemble_results(
    index: CallIndex, line_results: Sequence[LineResult], recipes: Sequence[Recipe | None]
) -> Results:
    """Concatenate `line_results`, which with `recipes` are in the order of `index.entries`."""
    rows = []
    outcomes = {}
    labelled_recipes = {}
    for entry, result, recipe in zip(index.entries, line_results, recipes, strict=True):
        rows += [entry.label | row for row in result.rows]
        labelled_recipes[entry.title] = entry.label | {"split": 0}, recipe
        if result.outcome:
            outcomes[entry.title] = result.outcome
    columns = dict.fromkeys(["method", *index.settings, "split", "stage", "seed", "kept", *TITLES])
    columns |= dict.fromkeys(name for row in rows for name in row)
    return Results(
        order_for_schema_inference(unify_column_types([columns | row for row in rows])),
        tuple(index.settings),
        outcomes,
        index.description,
        {"method": Cosine.name},
        list(labelled_recipes.values()),
    )
