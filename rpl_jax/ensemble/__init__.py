"""Train, select and fuse an ensemble of any model.

`init_state` and `run_steps` train one member as pure functions. `train` runs them for many, on
any devices, with checkpoints. Nothing in this package is specific to speakers.
"""

from rpl_jax.core.placement import Placement
from rpl_jax.core.programs import memory_of
from rpl_jax.ensemble.analysis import Analysis, analyze_outputs
from rpl_jax.ensemble.batches import (
    Batches,
    class_draws,
    shuffled_epochs,
    stream_batches,
    weighted_draws,
)
from rpl_jax.ensemble.curves import Curves
from rpl_jax.ensemble.engine import read_run, train, train_all
from rpl_jax.ensemble.fusion import fuse, map_seeds
from rpl_jax.ensemble.job import Job
from rpl_jax.ensemble.loop import TrainState, init_state, run_steps
from rpl_jax.ensemble.members import Members, draw_bootstrap_weights, draw_fold_weights
from rpl_jax.ensemble.models import PackedModel
from rpl_jax.ensemble.objective import Metric
from rpl_jax.ensemble.rules import Population, PopulationBasedTraining, SuccessiveHalving
from rpl_jax.ensemble.selection import compute_spectra, eigenvalue_variance, select
from rpl_jax.ensemble.trained import Trained

__all__ = [
    "Analysis",
    "Batches",
    "Curves",
    "Job",
    "Members",
    "Metric",
    "PackedModel",
    "Placement",
    "Population",
    "PopulationBasedTraining",
    "SuccessiveHalving",
    "TrainState",
    "Trained",
    "analyze_outputs",
    "class_draws",
    "compute_spectra",
    "draw_bootstrap_weights",
    "draw_fold_weights",
    "eigenvalue_variance",
    "fuse",
    "init_state",
    "map_seeds",
    "memory_of",
    "read_run",
    "run_steps",
    "select",
    "shuffled_epochs",
    "stream_batches",
    "train",
    "train_all",
    "weighted_draws",
]
