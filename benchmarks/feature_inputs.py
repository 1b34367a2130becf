"""The input files and jobs of `benchmarks.features`, which are created when they are first used."""

import json
import math
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import soundfile

import rpl_jax
from rpl_jax import Model, Table, ensemble
from rpl_jax.recipes import Robust

from .engine import build_job

SAMPLE_RATE = 16_000
CLIP_SECONDS = 3
UNKNOWN_SPEAKER_COUNT = 100
FEATURE_COUNT = 64


class Sizes(NamedTuple):
    """The sizes that a user sets, with their usual values.

    Attributes:
        speakers: The targets of a model.
        shots: The enrolment clips of each target.
        negatives: The negative speakers.
        seeds: The candidates of a model.
        clips: The clips of a test table or a manifest.
        trials: The lines of a trial list.
        splits: The splits of a sweep.
        points: The points of a sweep's grid.
        seconds: The duration of a recording, or of all the clips to augment.
        members: The members of an ensemble of MLPs.
        rows: Their training examples.
        steps: Their training steps.
    """

    speakers: int = 20
    shots: int = 6
    negatives: int = 50
    seeds: int = 6
    clips: int = 1000
    trials: int = 10_000
    splits: int = 2
    points: int = 1
    seconds: int = 30
    members: int = 8
    rows: int = 2000
    steps: int = 100


class Inputs:
    """The inputs for `sizes`. Each path is in the working directory, and names its own sizes."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    @property
    def targets(self) -> Path:
        return self._write_table("targets.npz", lambda: self._tables[0], "speakers", "shots")

    @property
    def negatives(self) -> Path:
        return self._write_table("negatives.npz", lambda: self._tables[1], "negatives")

    @property
    def test(self) -> Path:
        return self._write_table("test.npz", lambda: self._tables[2], "speakers", "clips")

    @property
    def kaldi_archive(self) -> Path:
        return self._write_table("test.ark", lambda: self._tables[2], "clips")

    @property
    def new_speaker(self) -> Path:
        def simulate_speaker() -> Table:
            return rpl_jax.as_table({"new": rpl_jax.simulated_speakers(targets=1, seed=1)[0]})

        return self._write_table("new.npz", simulate_speaker)

    @property
    def model(self) -> Path:
        return self._save_model("model", self.enroll)

    @property
    def median_model(self) -> Path:
        recipe = Robust().replace(fusion="median")
        return self._save_model("median", lambda: rpl_jax.load(self.model).refit(recipe=recipe))

    @property
    def trial_list(self) -> Path:
        def write_trials(path: Path) -> None:
            test = rpl_jax.as_table(self.test)
            pairs = np.random.default_rng(0).choice(len(test) ** 2, self.sizes.trials, False)
            left, right = divmod(pairs, len(test))
            is_same = test.require_speakers()[left] == test.require_speakers()[right]
            columns = is_same.astype(int), test.ids[left], test.ids[right]
            np.savetxt(path, np.column_stack(columns), "%s")

        return self._create_path("trials.txt", write_trials, "clips", "trials")

    @property
    def recording(self) -> Path:
        def write_recording(path: Path) -> None:
            turn_count = self.sizes.seconds // CLIP_SECONDS
            turns = [_synthesize_vowels(index % 3) for index in range(turn_count)]
            soundfile.write(path, np.concatenate(turns), SAMPLE_RATE)

        return self._create_path("recording.wav", write_recording, "seconds")

    @property
    def audio_directory(self) -> Path:
        def write_clips(path: Path) -> None:
            waveforms = {
                f"speaker-{index}": _synthesize_vowels(index)
                for index in range(self.sizes.seconds // CLIP_SECONDS)
            }
            rpl_jax.write_clips(rpl_jax.as_clips(waveforms, sample_rate=SAMPLE_RATE), path)

        return self._create_path("audio", write_clips, "seconds")

    @property
    def audio_model(self) -> Path:
        """A model whose encoder has no weights, so that the other work dominates the time."""

        def save_model(path: Path) -> None:
            audio_directory = Inputs(Sizes()).audio_directory
            rpl_jax.enroll(audio_directory, recipe="cosine", encoder="logmel").save(path)

        return self._create_path("audio-model", save_model)

    @property
    def vector_directory(self) -> Path:
        def write_vectors(path: Path) -> None:
            test = self._tables[2]
            for clip_id, embedding in zip(test.ids, test.embeddings, strict=True):
                (path / clip_id).parent.mkdir(parents=True, exist_ok=True)
                np.save(path / clip_id, embedding)

        return self._create_path("vectors", write_vectors, "clips")

    @property
    def csv_manifest(self) -> Path:
        lines = [f"{path},{speaker},{start},{start + 1}" for path, speaker, start in self._segments]
        return self._write_lines("manifest.csv", ["path,speaker,start,end", *lines])

    @property
    def json_manifest(self) -> Path:
        lines = [
            json.dumps({"audio_filepath": path, "label": speaker, "offset": start, "duration": 1})
            for path, speaker, start in self._segments
        ]
        return self._write_lines("manifest.jsonl", lines)

    @property
    def kaldi_manifest(self) -> Path:
        def write_files(directory: Path) -> None:
            directory.mkdir()
            segments = list(enumerate(self._segments))
            lines_by_name = {
                "wav.scp": [f"recording {self.recording.absolute()}"],
                "utt2spk": [f"{index} {speaker}" for index, (_, speaker, _) in segments],
                "segments": [
                    f"{index} recording {start} {start + 1}" for index, (_, _, start) in segments
                ],
            }
            for name, lines in lines_by_name.items():
                (directory / name).write_text("\n".join(lines))

        return self._create_path("kaldi", write_files, "clips") / "wav.scp"

    @property
    def learning_rates(self) -> str:
        """The values of a sweep's grid, as `--vary` takes them."""
        return ",".join(f"{rate:.4f}" for rate in np.linspace(0.01, 0.03, self.sizes.points))

    @cached_property
    def job(self) -> ensemble.Job:
        shape = self.sizes.rows, FEATURE_COUNT
        return build_job(np.random.default_rng(0).random(shape, np.float32), 32, self.sizes.steps)

    @property
    def search_job(self) -> ensemble.Job:
        """The job with a validation error, and with the learning rate as a hyperparameter."""
        batch = tuple(column[:256] for column in self.job.data)
        return self.job.replace(
            optimizer=optax.adam,
            validate=lambda network: self.job.loss(network, batch, None).mean(),
            validate_every=20,
        )

    @property
    def members(self) -> ensemble.Members:
        learning_rates = np.geomspace(1e-4, 1e-1, self.sizes.members)
        return ensemble.Members(hyperparameters={"learning_rate": learning_rates})

    def enroll(self, **settings: object) -> Model:
        """Fit the default recipe with `settings`, and with validation clips if they need them."""
        recipe = Robust().replace(**settings)
        validation = self.test if recipe.needs_validation else None
        return rpl_jax.enroll(
            self.targets,
            self.negatives,
            recipe=recipe,
            seeds=self.sizes.seeds,
            validation=validation,
        )

    @cached_property
    def _tables(self) -> tuple[Table, Table, Table]:
        sizes = self.sizes
        targets, negatives, test = rpl_jax.simulated_speakers(
            targets=sizes.speakers,
            shots=sizes.shots,
            negatives=sizes.negatives,
            unknowns=UNKNOWN_SPEAKER_COUNT,
            test_clips=math.ceil(sizes.clips / (sizes.speakers + UNKNOWN_SPEAKER_COUNT)),
        )
        return targets, negatives, test[np.linspace(0, len(test) - 1, sizes.clips).astype(int)]

    @cached_property
    def _segments(self) -> list[tuple[str, str, float]]:
        """The file, the speaker and the start of each segment of 1 s in a manifest."""
        path = str(self.recording)
        starts = np.linspace(0, self.sizes.seconds - 1, self.sizes.clips).round(4).tolist()
        return [(path, f"speaker-{index // 10}", start) for index, start in enumerate(starts)]

    def _save_model(self, name: str, fit_model: Callable[[], Model]) -> Path:
        size_names = "speakers", "shots", "negatives", "seeds"
        return self._create_path(name, lambda path: fit_model().save(path), *size_names)

    def _write_table(self, name: str, get_table: Callable[[], Table], *size_names: str) -> Path:
        return self._create_path(
            name, lambda path: rpl_jax.write_table(get_table(), path), *size_names
        )

    def _write_lines(self, name: str, lines: list[str]) -> Path:
        return self._create_path(name, lambda path: path.write_text("\n".join(lines)), "clips")

    def _create_path(self, name: str, write: Callable[[Path], object], *size_names: str) -> Path:
        """Return the path of `name` at the sizes in `size_names`. Call `write` if it is missing."""
        prefix = "".join(f"{getattr(self.sizes, size_name)}-" for size_name in size_names)
        path = Path(prefix + name)
        if not path.exists():
            write(path)
        return path


@cache
def _synthesize_vowels(speaker: int) -> np.ndarray:
    """Return `CLIP_SECONDS` of a voiced sound with three syllables per second."""
    pitch, formant = np.random.default_rng(speaker).uniform((100, 500), (220, 900))
    syllables = 3 * np.arange(CLIP_SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    pitches = pitch * (1 + 0.25 * np.sin(np.pi * syllables))
    harmonics = np.arange(1, 20)[:, None]
    formants = formant * (1 + 0.4 * np.sin(2 * syllables))
    gains = 0.01 + 1 / (1 + ((harmonics * pitches - formants) / 90) ** 2)
    waveform = (gains * np.sin(harmonics * 2 * np.pi * pitches.cumsum() / SAMPLE_RATE)).sum(axis=0)
    return 0.1 * waveform * (np.sin(np.pi * syllables) ** 2 + 0.1)
