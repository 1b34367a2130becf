"""A user's Python function as an encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rpl_jax.core.placement import Placement, Precision
from rpl_jax.data.audio.waveform import SAMPLE_RATE, Waveform
from rpl_jax.encoders.architectures import ENCODERS
from rpl_jax.errors import InputError

_PROBE_SIZE = 8


@dataclass(frozen=True, eq=False, repr=False)
class FunctionEncoder:
    """The registry entry of a user's function from one waveform to its embedding."""

    name: str
    function: Callable[[Waveform], ArrayLike]
    version: str | None = None
    has_frames = False

    def __repr__(self) -> str:
        # The registry lets an entry replace another with an equal `repr`. So any function may take
        # over this name, and `compute_probe` distinguishes them.
        return "a function"

    def __call__(
        self,
        waveforms: Sequence[Waveform],
        *,
        precision: Precision = "float32",
        placement: Placement | None = None,
    ) -> np.ndarray:
        """Return one embedding per waveform. `precision` and `placement` are ignored."""
        embeddings = [
            np.asarray(self.function(waveform.copy()), np.float32).squeeze()
            for waveform in waveforms
        ]
        shapes = {embedding.shape for embedding in embeddings}
        if len(shapes) > 1 or embeddings[0].ndim != 1:
            raise InputError(
                f"the encoder {self.name} must return one vector of one size for every waveform, "
                f"but returned the shapes {shapes}"
            )
        return np.stack(embeddings)

    def compute_probe(self) -> tuple[float, ...]:
        """Return a random projection of the function's output for a fixed test signal.

        Tables and models store it, to detect that the function has changed.
        """
        rng = np.random.default_rng(0)
        time = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
        sawtooth = (time * (110 + 20 * time)) % 1 - 0.5
        noise = rng.normal(0, 0.01, len(time))
        signal = (0.2 * sawtooth * np.sin(9 * time) + noise).astype(np.float32)
        # The second length checks that the embedding's size does not depend on the duration.
        waveforms = [signal, signal[:SAMPLE_RATE]]
        embedding = self(waveforms)[0]
        repeated_embedding = self(waveforms)[0]
        difference = np.linalg.norm(embedding - repeated_embedding)
        if not difference <= 1e-4 * np.linalg.norm(embedding):  # NaN fails the comparison too.
            raise InputError(
                f"the encoder {self.name} must return the same finite values on every call with "
                "the same waveform; put its network in evaluation mode"
            )
        projection = rng.normal(size=(_PROBE_SIZE, len(embedding)))
        return tuple((projection @ embedding).tolist())


def register_encoder(
    name: str, function: Callable[[Waveform], ArrayLike], *, version: str | None = None
) -> None:
    """Register `function` as the encoder `name`.

    A saved model does not store the function. Register it again in every process in which a model
    that was enrolled with it receives audio.

    Args:
        name: The name to pass as `encoder`. It replaces any function that has this name.
        function: A deterministic function from one mono 16 kHz waveform to its embedding.
        version: A string that the caller changes whenever the output of `function` changes.
            Features are cached only if it is set, because nothing else shows that a Python
            function is unchanged.

    Raises:
        InputError: If `name` is the name of a built-in encoder.
    """
    ENCODERS.add(name, FunctionEncoder(name, function, version))
