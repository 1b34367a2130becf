"""A model of the cosines within and between speakers: typical values, and estimates from clips.

The audit, the threshold and the domain axis all interpret cosines with this model.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from rpl_jax.data.vectors import Labels, Rows, compute_class_means

# The mean between-speaker cosine if the speakers are unrelated.
UNRELATED_COSINE = 0.05
# The same if they share a studio and a script. A mean that exceeds this by more than one standard
# deviation indicates an offset that is common to all embeddings.
RELATED_COSINE = 0.19
# The standard deviation of between-speaker cosines.
COSINE_DEVIATION = 0.1
# The typical cosine between two clips of the same speaker.
WITHIN_SPEAKER_COSINE = 0.7
# What a telephone channel on both sides adds to a cosine near 0, or to any cosine's arctanh.
TELEPHONE_SHIFT = 0.3

_SPEAKER_BLOCK_SIZE = 512
# The coefficients of the linear threshold in `Similarity.find_aliases`.
_ALIAS_SESSION_WEIGHT = 0.7
_ALIAS_COHORT_WEIGHT = 0.2
_ALIAS_Z_SCORE = 1.4
# An outlier lies beyond this fraction of the distance from the within-speaker cosine to the
# between-speaker cosine.
_OUTLIER_FRACTION = 2 / 3
_MIN_OUTLIER_Z_SCORE = 3.25

SpeakerPairs = Int[np.ndarray, "pairs 2"]


def compute_offset_scale(between_cosine: float) -> float:
    """Return the factor by which a common offset has shrunk distances, from `between_cosine`."""
    return float(np.clip((1 - between_cosine) / (1 - RELATED_COSINE - COSINE_DEVIATION), 1e-6, 1))


def get_typical_scale(dimension: int) -> float:
    """Return the standard deviation of between-speaker cosines, larger at a low `dimension`."""
    return max(COSINE_DEVIATION, dimension**-0.5)


def remove_channel_shift(cosines: np.ndarray, narrowness_difference: np.ndarray) -> np.ndarray:
    """Return `cosines` corrected for the `narrowness_difference` between their two sides."""
    return cosines / (1 - TELEPHONE_SHIFT * np.abs(narrowness_difference))


def compute_within_class_cosines(
    means: Rows, clip_counts: Int[np.ndarray, " classes"]
) -> np.ndarray:
    """Return the mean cosine within each class from the `means` of its unit rows; 0 for one row."""
    return (clip_counts * np.square(means).sum(axis=1) - 1) / (clip_counts - 1).clip(1)


class Similarity(NamedTuple):
    """The cosine statistics of labelled clips.

    Attributes:
        between: The typical cosine between clips of different speakers.
        within: The typical cosine between clips of the same speaker.
        scale: The result of `compute_offset_scale`.
        means: Each speaker's mean row. The dot product of two is their clips' mean cosine.
        within_cosines: Each speaker's mean within-speaker cosine, shrunk towards `within` if the
            speaker has few clips.
        narrowness: The narrowness of each speaker's widest-band clip.
    """

    between: float
    within: float
    scale: float
    means: Rows
    within_cosines: Float[np.ndarray, " speakers"]
    narrowness: Float[np.ndarray, " speakers"]

    @classmethod
    def from_rows(
        cls, rows: Rows, labels: Labels, narrowness: ArrayLike = 0, *, centred: bool = False
    ) -> Self:
        """Estimate the statistics by medians, which are robust to a few wrong labels.

        Args:
            rows: Unit-length embeddings.
            labels: The speaker index of each row.
            narrowness: The narrowness of each row's channel.
            centred: Whether the embeddings are known to have no common offset.
        """
        means = compute_class_means(rows, labels)
        clip_counts = np.bincount(labels)
        speaker_narrowness = np.ones(len(means))
        np.minimum.at(speaker_narrowness, labels, np.asarray(narrowness))

        within_cosines = compute_within_class_cosines(means, clip_counts)
        # Duplicates of a single clip carry no information.
        is_informative = (clip_counts > 1) & (within_cosines < 1 - 1e-6)
        within = float(np.median(within_cosines[is_informative])) if is_informative.any() else None

        pair_cosines = _sample_between_cosines(means, speaker_narrowness)
        is_only_evidence = len(pair_cosines) == 1 and within is None and not centred
        if len(pair_cosines) > 1 or is_only_evidence:
            between = float(np.median(pair_cosines))
            scale = compute_offset_scale(between)
        else:
            # Two names may be one speaker, so only the within-speaker cosine reveals an offset.
            scale = 1
            if not centred and within is not None:
                scale = min(1, (1 - within) / (1 - WITHIN_SPEAKER_COSINE))
            between = 1 - scale * (1 - UNRELATED_COSINE)
        if within is None:
            within = 1 - scale * (1 - WITHIN_SPEAKER_COSINE)
        shrunk_cosines = within_cosines + (within - within_cosines) / clip_counts
        within_cosines = np.where(is_informative, shrunk_cosines, within)
        return cls(between, within, scale, means, within_cosines, speaker_narrowness)

    def find_same_speakers(self, fraction: float = 1 / 2) -> SpeakerPairs:
        """Return the pairs of classes that are the same speaker, with the lower index first.

        A pair's cosine must exceed `fraction` of the distance from the between-speaker cosine to
        the lower of its within-speaker cosines. It must also exceed chance, which grows with the
        number of speakers.
        """
        within_cosines = self._floored_within_cosines
        chance_excess = self._chance_excess
        norms = np.linalg.norm(self.means, axis=1)
        pair_blocks = []
        for start in range(0, len(self.means), _SPEAKER_BLOCK_SIZE):
            cosines = self.means[start : start + _SPEAKER_BLOCK_SIZE] @ self.means[start:].T
            is_candidate = cosines > self.between + chance_excess * norms.min() ** 2
            # `np.nonzero` is several times slower for a matrix than for a vector.
            rows, columns = divmod(np.flatnonzero(is_candidate), cosines.shape[1])
            rows, columns = rows[rows < columns], columns[rows < columns]
            first, second = start + rows, start + columns
            cosines = remove_channel_shift(
                cosines[rows, columns], self.narrowness[first] - self.narrowness[second]
            )
            between = self._predict_between_cosines(first, second)
            within = np.minimum(within_cosines[first], within_cosines[second])
            min_excess = np.maximum(
                chance_excess * norms[first] * norms[second], fraction * (within - between)
            )
            pair_blocks.append(np.column_stack([first, second])[cosines - between > min_excess])
        return np.concatenate(pair_blocks)

    def find_aliases(self) -> SpeakerPairs:
        """Return the pairs from `find_same_speakers` that are certain enough to report.

        Similar speakers can pass that test too. So a pair's excess over the between-speaker cosine
        must also exceed a linear threshold, or twice the excess that chance gives. The threshold is
        the pair's within-speaker excess, lowered by part of the typical one: a high typical cosine
        indicates one session per name, so two names of one speaker differ by a session. It is
        raised by part of the pair's excess with its nearest other speakers.
        """
        pairs = self.find_same_speakers()
        first, second = pairs.T
        between = self._predict_between_cosines(first, second)
        min_excess = self.within_cosines[pairs].mean(axis=1) - between
        min_excess -= _ALIAS_SESSION_WEIGHT * (self.within - between)
        min_excess += _ALIAS_Z_SCORE * self.standard_deviation
        # With two speakers there is no cohort, and `between` is only a prior.
        if len(self.means) > 2:
            cohort_excess = np.array([self._compute_cohort_excess(pair) for pair in pairs])
            min_excess += _ALIAS_COHORT_WEIGHT * cohort_excess
            chance_excess = self._chance_excess * np.linalg.norm(self.means[pairs], axis=2).prod(1)
            chance_excess *= 1 + TELEPHONE_SHIFT * self.narrowness[first] * self.narrowness[second]
            min_excess = np.minimum(min_excess, 2 * chance_excess)
        cosines = np.einsum("ij,ij->i", self.means[first], self.means[second])
        narrowness_difference = self.narrowness[first] - self.narrowness[second]
        return pairs[remove_channel_shift(cosines, narrowness_difference) - between > min_excess]

    def compute_outlier_limit(self, speaker_index: int, within: float) -> float:
        """Return the cosine below which a clip is clearly not of speaker `speaker_index`.

        The limit lies below the speaker's mean cosine `within` by two thirds of the distance to
        `between`, and by at least 3.25 standard deviations. A telephone channel compresses the
        cosines, and shortens that distance in proportion.
        """
        between = float(self._predict_between_cosines(speaker_index, speaker_index))
        distance = max(
            _OUTLIER_FRACTION * (within - between), _MIN_OUTLIER_Z_SCORE * self.standard_deviation
        )
        return within - distance * (1 - TELEPHONE_SHIFT * float(self.narrowness[speaker_index]))

    @property
    def standard_deviation(self) -> float:
        """The standard deviation of between-speaker cosines."""
        return get_typical_scale(self.means.shape[1]) * self.scale

    @property
    def _floored_within_cosines(self) -> Float[np.ndarray, " speakers"]:
        return self.within_cosines.clip((self.between + self.within) / 2)

    @property
    def _chance_excess(self) -> float:
        """The expected excess over `between` of the nearest pair among this many speakers."""
        return np.log(len(self.means) + 2) * self.standard_deviation

    def _compute_cohort_excess(self, pair: Int[np.ndarray, " 2"]) -> float:
        """Return the mean excess of the two speakers in `pair` with their nearest other speaker."""
        between = self._predict_between_cosines(pair[:, None], np.arange(len(self.means))[None])
        excesses = self.means[pair] @ self.means.T - between
        return float(np.delete(excesses, pair, axis=1).max(axis=1).mean())

    def _predict_between_cosines(
        self, first: int | np.ndarray, second: int | np.ndarray
    ) -> np.ndarray:
        """Return the between-speaker cosine for the channels of speakers `first` and `second`."""
        return self.between + TELEPHONE_SHIFT * self.narrowness[first] * self.narrowness[second]


def _sample_between_cosines(means: Rows, narrowness: np.ndarray) -> Float[np.ndarray, " pairs"]:
    """Return the channel-corrected cosine of each pair in a bounded sample of speakers."""
    sample = slice(None, None, 1 + len(means) // _SPEAKER_BLOCK_SIZE)
    channel_shifts = TELEPHONE_SHIFT * np.outer(narrowness[sample], narrowness[sample])
    cosines = means[sample] @ means[sample].T - channel_shifts
    return cosines[np.triu_indices(len(cosines), 1)]
