"""Time the engine and plain JAX on a user's MLP, at odd values of each size in turn."""

import optax

from .harness import Row
from .user_models import MLP, Case, measure_case

USUAL_SIZES = {"seeds": 7, "batch size": 16, "width": 201}
ODD_SIZES = {"seeds": (1, 3, 31), "batch size": (1, 3, 17, 33, 101), "width": (11, 67, 613)}
INPUT_SHAPE = (77,)
STEPS_PER_EPOCH = 40
EPOCHS = 10


def measure_cases() -> list[Row]:
    """Return a row for each of `ODD_SIZES`, with the other sizes at their usual values."""
    optimizer = optax.sgd(0.01, momentum=0.9)
    rows = []
    for name, values in ODD_SIZES.items():
        for value in values:
            seed_count, batch_size, width = (USUAL_SIZES | {name: value}).values()
            row_count = STEPS_PER_EPOCH * batch_size
            case = Case(MLP(width), INPUT_SHAPE, optimizer, row_count, batch_size, EPOCHS)
            rows.append(measure_case(f"MLP, {name} {value}", case, seed_count))
    return rows
