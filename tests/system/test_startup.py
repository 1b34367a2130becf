"""Loading without Orbax, and compiling ahead of use."""

import sys
from pathlib import Path
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp

import rpl_jax
from rpl_jax.core import programs
from rpl_jax.data.enrolment import Enrolment
from rpl_jax.recipes import Robust
from rpl_jax.system.precompilation import precompile_selection_and_scoring
from rpl_jax.system.storage.checkpoint_reader import read_checkpoint


class Pair(NamedTuple):
    first: object
    second: object


class Empty(NamedTuple):
    pass


def test_a_checkpoint_reads_as_it_does_in_orbax(tmp_path):
    tree = {
        "list": [np.arange(index + 1.0) for index in range(11)],
        "tuple": (np.array(True), None, {"0": np.ones(2, ml_dtypes.bfloat16)}),
        "fields": Pair(np.ones((2, 3), np.uint16), Empty()),
        "keys": {"a.b": np.array(1), "ü c/d": np.array(2)},
        "integers": {0: np.array(3), 5: np.array(4)},
        "empty": {"dict": {}, "list": [], "tuple": ()},
    }
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
    checkpointer.save(tmp_path / "a b%20#?", tree)
    expected = checkpointer.restore(tmp_path / "a b%20#?")
    actual = read_checkpoint(tmp_path / "a b%20#?")
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for arrays in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(*arrays, strict=True)


def test_loading_a_model_does_not_import_orbax(monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    record_path = min((Path(__file__).parents[1] / "stored/format-5").rglob("model.json"))
    assert rpl_jax.load(record_path.parent).speakers


def test_only_training_compiles_after_the_precompilation(monkeypatch):
    targets, negatives, _ = rpl_jax.simulated_speakers(dimension=13)
    recipe = Robust(steps=2)
    precompile_selection_and_scoring(recipe, Enrolment(targets, negatives), 3, "float32", None)
    compile_trace = programs._compile_trace
    compiled_names = []

    def record_name(traced):
        compiled_names.append(traced.fun_name)
        return compile_trace(traced)

    monkeypatch.setattr(programs, "_compile_trace", record_name)
    rpl_jax.enroll(targets, negatives, recipe=recipe, seeds=3, audit=False)
    assert [name.removeprefix("ready_") for name in compiled_names] == ["train_seed_batch"]
