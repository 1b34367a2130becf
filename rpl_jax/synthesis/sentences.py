"""The default texts for speech synthesis, and random sampling of texts."""

from collections.abc import Sequence

import numpy as np

from rpl_jax.errors import InputError

_DEFAULT_TEXTS = (
    "The bakery on the corner opens an hour before the first train.",
    "Could you remind me which shelf the yellow jug belongs on?",
    "We measured the garden twice and still bought too much gravel.",
    "A thick fog rolled over the harbour just after midnight.",
    "Please switch off the kitchen lights when you go upstairs.",
    "Nobody expected the youngest player to score the winning goal!",
    "My neighbour keeps three goats and a very noisy rooster.",
    "How long does it usually take to walk to the village?",
    "She folded the map and pointed towards the distant bridge.",
    "The museum will be closed on Thursday for urgent repairs.",
    "I would rather have soup than another cheese sandwich.",
    "Heavy rain is likely this evening, so bring the chairs inside.",
    "His voice grew quiet as he reached the final chapter.",
    "What a pleasure it is to see you all here again!",
    "Put the oranges in the blue bowl beside the window.",
    "They sailed south for eleven days without sighting land.",
    "Is there enough room in the van for both bicycles?",
    "The children were busy building a castle out of boxes.",
    "Turn left at the church and follow the narrow path.",
    "Our meeting has been moved to a quarter past four.",
)


def draw_texts(texts: Sequence[str] | None, count: int, rng: np.random.Generator) -> list[str]:
    """Draw `count` of the non-blank `texts`, repeating none until all have been used."""
    if texts is None:
        texts = _DEFAULT_TEXTS
    usable_texts = [text.strip() for text in texts if text.strip()]
    if isinstance(texts, str) or not usable_texts:
        raise InputError(f"texts must be a list of at least one non-blank text, not {texts!r:.60}")
    if count < 1:
        raise InputError(f"clips must be at least 1, not {count}")
    indices = np.resize(rng.permutation(len(usable_texts)), count)
    return [usable_texts[index] for index in indices]


def create_rng(seed: int) -> np.random.Generator:
    """Return a random generator for any integer `seed`, including a negative one."""
    return np.random.default_rng(seed % 2**64)
