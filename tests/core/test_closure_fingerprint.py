"""The closure fingerprint changes with all state that a function reads, or else is None."""

import enum
import os
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from rpl_jax.core.closure_fingerprint import compute_closure_fingerprint
from rpl_jax.losses import Loss

SCALE = 1.0
config_module = ModuleType("config_module")
config_module.scale = 1.0


def scale_input(x):
    return SCALE * x


@jax.custom_vjp
def scale_gradient(x):
    return x


scale_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (SCALE * gradient,))


class LinenModel(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        return SCALE * nn.relu(nn.Dense(self.width, dtype=jnp.float32)(x[:, :1]))


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.layer = nnx.Linear(2, 2, rngs=rngs)

    def __call__(self, x):
        return SCALE * nnx.gelu(self.layer(x))


class Base:
    @property
    def scale(self):
        return SCALE


class Derived(Base):
    pass


@dataclass(slots=True)
class SlottedConfig:
    scale: float


class TupleConfig(NamedTuple):
    scale: float


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


def close_over(value):
    return lambda: value


@pytest.mark.parametrize(
    "function",
    [
        scale_input,
        lambda x: [scale_input(item) for item in x],
        lambda x: lambda: np.sqrt(SCALE),
        lambda x, helper=scale_input: helper(x),
        partial(jax.vmap(scale_input), 1),
        jax.jit(scale_input),
        scale_gradient,
        optax.adamw(scale_input),
        LinenModel(3).apply,
        lambda key: NnxModel(nnx.Rngs(key)),
        close_over(Derived()),
        close_over({"activations": [scale_input]}),
    ],
)
def test_a_global_is_found_through_any_reference(function, monkeypatch):
    before = compute_closure_fingerprint(function)
    assert before and compute_closure_fingerprint(function) == before
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert compute_closure_fingerprint(function) not in (before, None)


@pytest.mark.parametrize(
    ("value", "mutate"),
    [
        (np.ones(3), lambda array: array.fill(2)),
        ([1], lambda items: items.__setitem__(0, 1.0)),
        ({"a": 0.0}, lambda entries: entries.update(a=-0.0)),
        ({"a": 1}, lambda entries: entries.update(b=entries.pop("a"))),
        ({1}, lambda items: items.add(2)),
        (SimpleNamespace(scale=1), lambda config: setattr(config, "scale", 2)),
        (SlottedConfig(1), lambda config: setattr(config, "scale", 2)),
        ([TupleConfig(1)], lambda items: items.__setitem__(0, TupleConfig(2))),
        ([Mode.FAST], lambda items: items.__setitem__(0, Mode.SLOW)),
        ([jnp.ones(2)], lambda items: items.__setitem__(0, jnp.zeros(2))),
        ([jnp.tanh], lambda items: items.__setitem__(0, np.tanh)),
        ([lambda x: x + 1], lambda items: items.__setitem__(0, lambda x: x + 2)),
        (type("Config", (), {"scale": 1})(), lambda config: setattr(type(config), "scale", 2)),
        (lambda: 0, lambda function: setattr(function, "scale", 2)),
    ],
)
def test_a_mutation_changes_the_fingerprint(value, mutate):
    before = compute_closure_fingerprint(close_over(value))
    mutate(value)
    assert before and compute_closure_fingerprint(close_over(value)) not in (before, None)


def test_large_state_is_left_to_tracing():
    assert compute_closure_fingerprint(list(range(100_000))) is None
    assert compute_closure_fingerprint(np.broadcast_to(0.0, 2**40)) is None


def test_a_random_key_counts_by_content():
    fingerprints = [compute_closure_fingerprint(jax.random.key(seed)) for seed in (0, 0, 1)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_an_attribute_of_a_module_is_followed(monkeypatch):
    def get_scale():
        return config_module.scale

    before = compute_closure_fingerprint(get_scale)
    monkeypatch.setattr(config_module, "scale", 2.0)
    assert before and compute_closure_fingerprint(get_scale) not in (before, None)


def import_scale():
    from config_module import scale

    return scale


@pytest.mark.parametrize(
    "function",
    [
        lambda: time.time(),
        lambda: random.random(),
        lambda: np.random.rand(),
        lambda: np.load("scale.npy"),
        lambda: jnp.load("scale.npy"),
        lambda: os.environ["SCALE"],
        lambda: Path("scale").read_text(),
        lambda: globals()["SCALE"],
        lambda name: getattr(config_module, name),
        lambda: Loss.of("custom"),
        import_scale,
        cache(scale_input),
        close_over(open),
        close_over(np.random.default_rng(0)),
        close_over(iter([1, 2])),
        close_over(defaultdict(float)),
        close_over(np.array([None])),
        close_over(jax.config),
    ],
)
def test_hidden_state_has_no_fingerprint(function):
    assert compute_closure_fingerprint(function) is None
