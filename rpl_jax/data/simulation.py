"""Simulated speaker embeddings, for demonstrations, benchmarks and tests."""

import numpy as np

from rpl_jax.data.table import Table


def simulated_speakers(
    *,
    targets: int = 5,
    shots: int = 6,
    negatives: int = 50,
    unknowns: int = 20,
    test_clips: int = 40,
    dimension: int = 192,
    seed: int = 0,
) -> tuple[Table, Table, Table]:
    """Simulate embeddings of targets, negatives and test clips.

    An embedding is the sum of its speaker's mean, a session effect in a low-dimensional subspace
    that all speakers share, and noise. Targets are enrolled in one session and tested in others.
    Results on these tables do not predict accuracy on real voices.

    Args:
        targets: The number of target speakers.
        shots: The number of enrolment clips per target.
        negatives: The number of negative speakers, each with 6 clips.
        unknowns: The number of speakers who occur only in the test clips.
        test_clips: The number of test clips per target and per unknown speaker.
        dimension: The dimension of the embeddings.
        seed: The seed of the random number generator.

    Returns:
        The tables `(targets, negatives, test)`.
    """
    rng = np.random.default_rng(seed)
    spectrum = (1 + np.arange(dimension) / 16) ** -0.5
    session_axes = rng.normal(size=(12, dimension)) * spectrum / 12**0.5

    def draw_speaker_means(role: str, speaker_count: int) -> dict[str, np.ndarray]:
        return {
            f"{role}-{index + 1}": rng.normal(size=dimension) * spectrum
            for index in range(speaker_count)
        }

    def draw_clips(
        speaker_means: dict[str, np.ndarray], clip_count: int, session_count: int, subset: str
    ) -> Table:
        speakers = list(speaker_means)
        session_indices = np.arange(clip_count) % session_count
        session_effects = rng.normal(size=(len(speakers), session_count, len(session_axes)))
        clip_effects = session_effects[:, session_indices]
        noise = rng.standard_normal((len(speakers), clip_count, dimension), np.float32)
        means = np.array(list(speaker_means.values()))[:, None]
        embeddings = means + 0.9 * clip_effects @ session_axes + 0.35 * noise
        return Table(
            embeddings.reshape(-1, dimension),
            speakers=np.repeat(speakers, clip_count),
            sessions=np.tile([f"{subset}-{index + 1}" for index in session_indices], len(speakers)),
            ids=[
                f"{speaker}/{subset}-{index + 1}"
                for speaker in speakers
                for index in range(clip_count)
            ],
            source=f"the simulated {subset} clips",
        )

    target_means = draw_speaker_means("target", targets)
    target_table = draw_clips(target_means, shots, 1, "enrolment")
    negative_table = draw_clips(draw_speaker_means("negative", negatives), 6, 6, "negative")
    test_means = target_means | draw_speaker_means("unknown", unknowns)
    test_table = draw_clips(test_means, test_clips, test_clips, "test")
    return target_table, negative_table, test_table
