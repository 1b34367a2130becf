"""Classification losses for a single seed. `Loss.of(name)` returns a loss by its name.

In the formulas, z is an embedding, y is its label, and CE(l, y) is the softmax cross-entropy of
the logits l.
"""

from rpl_jax.losses.loss import Classes, Head, Loss, cross_entropy, unit, unit_points
from rpl_jax.losses.reciprocal import RPL, SpeakerRPLv1, SpeakerRPLv2
from rpl_jax.losses.softmax import AAMSoftmax, AMSoftmax, LogitNorm, Softmax

__all__ = [
    "RPL",
    "AAMSoftmax",
    "AMSoftmax",
    "Classes",
    "Head",
    "LogitNorm",
    "Loss",
    "Softmax",
    "SpeakerRPLv1",
    "SpeakerRPLv2",
    "cross_entropy",
    "unit",
    "unit_points",
]
