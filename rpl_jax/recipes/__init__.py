"""Recipes: typed, frozen settings that define how a model is fitted and how it scores clips.

`Recipe.of(name)` returns a recipe by its name.
"""

from rpl_jax.recipes.baselines import PLDA, ASNorm, Cosine, PaperV1, Whitening
from rpl_jax.recipes.distilled import Distilled
from rpl_jax.recipes.ensemble_recipe import EnsembleRecipe
from rpl_jax.recipes.frame_recipe import FrameRecipe
from rpl_jax.recipes.fusion import Fusion, Mean, Median
from rpl_jax.recipes.paper import Paper
from rpl_jax.recipes.projection import FrontEnd
from rpl_jax.recipes.recipe import Recipe
from rpl_jax.recipes.robust import Robust
from rpl_jax.recipes.samplers import Balanced, Draws, Episodic, Epochs, Sampler
from rpl_jax.recipes.selection import Eigenvalue, Evidence, Greedy, Selection, Weighted
from rpl_jax.recipes.transformer import Transformer, TransformerPaper

DEFAULT_RECIPE = "robust"

__all__ = [
    "DEFAULT_RECIPE",
    "PLDA",
    "ASNorm",
    "Balanced",
    "Cosine",
    "Distilled",
    "Draws",
    "Eigenvalue",
    "EnsembleRecipe",
    "Episodic",
    "Epochs",
    "Evidence",
    "FrameRecipe",
    "FrontEnd",
    "Fusion",
    "Greedy",
    "Mean",
    "Median",
    "Paper",
    "PaperV1",
    "Recipe",
    "Robust",
    "Sampler",
    "Selection",
    "Transformer",
    "TransformerPaper",
    "Weighted",
    "Whitening",
]
