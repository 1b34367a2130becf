"""Time each feature at its usual size, and at ten times each size that a user sets.

A ratio above 10 means that the time grows faster than the input. Times are warm: compiled programs
are in memory for Python, and in the disk cache for a command, which is timed for one size.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir
from functools import cache, partial
from itertools import count
from pathlib import Path
from timeit import timeit
from typing import NamedTuple

import click
import jax
import numpy as np

import rpl_jax
from rpl_jax import ensemble

from .engine import BATCH_SIZE
from .feature_inputs import Inputs, Sizes
from .harness import Row, Timing, Workload, build_row, run_in_subprocess

SCALE = 10
# A workload is repeated until its warm calls have taken this long.
MIN_TIMED_SECONDS = 0.3
CACHE_DIRECTORY = Path("cache")
ROW_FORMAT = "{:<28}{:<20}{:>9}{:>9}{:>7}{:>10}{:>9}{:>7}"
ENROLL_COMMAND = "enroll {0.targets} --negatives {0.negatives} --seeds {0.sizes.seeds} -o {1}"
SWEEP_COMMAND = (
    "compare {0.test} --splits {0.sizes.splits} --seeds {0.sizes.seeds} "
    "--vary learning_rate={0.learning_rates}"
)

_output_indices = count()


class Case(NamedTuple):
    """A feature to time.

    Attributes:
        size_names: The fields of `Sizes` to multiply in turn, separated by spaces.
        prepare: The function that returns the workload. It is not timed.
        command: The arguments of `rpl`, in which {0} is the `Inputs` and {1} is an unused path.
            It is timed for the first of `size_names`.
        sizes: The usual sizes.
    """

    size_names: str
    prepare: Callable[[Inputs], Workload]
    command: str | None = None
    sizes: Sizes = Sizes()


class Growth(NamedTuple):
    """The seconds of a case at the usual value of `size`, and at `SCALE` times that."""

    case: str
    size: str
    python_seconds: tuple[float, float]
    command_seconds: tuple[float, float] | None


def _generate_output_path(suffix: str = "") -> str:
    return f"output-{next(_output_indices)}{suffix}"


def _call_method(method: str, *arguments: object) -> Callable[[Inputs], Workload]:
    """Return a `Case.prepare` that calls the model's `method` on the test clips and `arguments`."""
    return lambda inputs: partial(
        getattr(rpl_jax.load(inputs.model), method), inputs.test, *arguments
    )


def _prepare_saving(method: str, suffix: str, inputs: Inputs) -> Workload:
    write_model = getattr(rpl_jax.load(inputs.model), method)
    return lambda: write_model(_generate_output_path(suffix))


def _prepare_report(inputs: Inputs) -> Workload:
    model = rpl_jax.load(inputs.model)

    def write_outputs() -> None:
        outcome = rpl_jax.measure(model, inputs.test, candidates=True)
        outcome.write_scores(_generate_output_path(".txt"))
        rpl_jax.write_report(_generate_output_path(".html"), {"model": outcome})

    return write_outputs


def _prepare_trials(recipe: str, inputs: Inputs) -> Workload:
    cohort = None if recipe == "cosine" else inputs.negatives
    return partial(
        rpl_jax.score_trials, inputs.test, inputs.trial_list, recipe=recipe, cohort=cohort
    )


def _run_sweep(inputs: Inputs, directory: str | None = None) -> rpl_jax.Results:
    splits = rpl_jax.as_splits(inputs.test, splits=inputs.sizes.splits)
    grid = {"learning_rate": [float(rate) for rate in inputs.learning_rates.split(",")]}
    return rpl_jax.sweep(splits, grid=grid, seeds=inputs.sizes.seeds, folder=directory)


@cache
def _save_sweep(inputs: Inputs) -> str:
    directory = _generate_output_path()
    _run_sweep(inputs, directory)
    return directory


def _prepare_results(inputs: Inputs) -> Workload:
    directory = _save_sweep(inputs)

    def write_outputs() -> None:
        results = rpl_jax.read_sweep(directory)[-1]
        repr(results)
        results.write_csv(_generate_output_path(".csv"))
        results.write_report(_generate_output_path(".html"))

    return write_outputs


def _prepare_rule(rule: Callable[..., ensemble.Population], inputs: Inputs) -> Workload:
    return partial(ensemble.train, inputs.search_job, inputs.members, rule=rule)


def _prepare_bootstrap(inputs: Inputs) -> Workload:
    weights = ensemble.draw_bootstrap_weights(inputs.sizes.rows, inputs.sizes.members)
    return partial(ensemble.train, inputs.search_job, inputs.members.replace(row_weights=weights))


def _prepare_logging(inputs: Inputs) -> Workload:
    return partial(ensemble.train, inputs.job, inputs.sizes.members, log=id, log_every=20)


def _prepare_stream(inputs: Inputs) -> Workload:
    batches = [
        tuple(column[start : start + BATCH_SIZE] for column in inputs.job.data)
        for start in range(0, inputs.sizes.rows - BATCH_SIZE, BATCH_SIZE)
    ]
    schedule = ensemble.stream_batches(steps=inputs.sizes.steps)
    job = inputs.job.replace(data=batches, batches=schedule)
    return partial(ensemble.train, job, inputs.sizes.members)


def _prepare_resuming(inputs: Inputs) -> Workload:
    def train_and_resume() -> None:
        directory = _generate_output_path()
        for _ in range(2):
            ensemble.train(inputs.job, inputs.sizes.members, folder=directory)

    return train_and_resume


def _prepare_result_files(inputs: Inputs) -> Workload:
    trained = ensemble.train(inputs.job, inputs.sizes.members)

    def save_and_load() -> None:
        path = _generate_output_path()
        trained.save(path)
        ensemble.Trained.load(path).to_rows()

    return save_and_load


def _prepare_output_analysis(inputs: Inputs) -> Workload:
    shape = inputs.sizes.members, inputs.sizes.rows, 10
    outputs = np.random.default_rng(0).standard_normal(shape, np.float32)
    return partial(ensemble.analyze_outputs, outputs, lambda fused: fused.max(axis=1).mean())


# A sweep draws its splits from the test clips, which need enough clips of each speaker.
SWEEP_SIZES = Sizes(clips=1500, seeds=3)
CASES = {
    "read a table": Case(
        "clips", lambda inputs: partial(rpl_jax.as_table, inputs.test), "embed {0.test} -o {1}.ark"
    ),
    "read a Kaldi archive": Case(
        "clips",
        lambda inputs: partial(rpl_jax.as_table, inputs.kaldi_archive),
        "embed {0.kaldi_archive} -o {1}.npz",
    ),
    "read a directory": Case(
        "clips",
        lambda inputs: partial(rpl_jax.as_table, inputs.vector_directory),
        "embed {0.vector_directory} -o {1}.npz",
    ),
    "read a CSV manifest": Case(
        "clips", lambda inputs: partial(rpl_jax.as_clips, inputs.csv_manifest)
    ),
    "read a JSON manifest": Case(
        "clips", lambda inputs: partial(rpl_jax.as_clips, inputs.json_manifest)
    ),
    "read a Kaldi manifest": Case(
        "clips", lambda inputs: partial(rpl_jax.as_clips, inputs.kaldi_manifest)
    ),
    "read a trial list": Case(
        "trials", lambda inputs: partial(rpl_jax.read_trials, inputs.trial_list)
    ),
    "score, cosine": Case(
        "trials clips", partial(_prepare_trials, "cosine"), "score {0.test} {0.trial_list}"
    ),
    **{
        f"score, {recipe}": Case(
            "trials clips",
            partial(_prepare_trials, recipe),
            "score {0.test} {0.trial_list} --cohort {0.negatives} --recipe " + recipe,
        )
        for recipe in ("as_norm", "plda")
    },
    "enroll": Case("speakers shots negatives seeds", lambda inputs: inputs.enroll, ENROLL_COMMAND),
    "enroll, keep_best": Case("clips", lambda inputs: partial(inputs.enroll, keep_best=True)),
    "enroll, greedy": Case("seeds", lambda inputs: partial(inputs.enroll, selection="greedy")),
    "add": Case(
        "speakers",
        lambda inputs: partial(rpl_jax.load(inputs.model).add, inputs.new_speaker),
        "add {0.model} {0.new_speaker} -o {1}",
        Sizes(speakers=100, seeds=30),
    ),
    "remove": Case(
        "speakers",
        lambda inputs: partial(rpl_jax.load(inputs.model).remove, "target-1"),
        "remove {0.model} target-1 -o {1}",
    ),
    "adapt": Case("clips speakers", _call_method("adapt"), "adapt {0.model} {0.test} -o {1}"),
    "calibrate": Case(
        "clips speakers", _call_method("calibrate"), "calibrate {0.model} {0.test} -o {1}"
    ),
    "identify": Case(
        "clips speakers seeds", _call_method("identify"), "identify {0.model} {0.test}"
    ),
    "identify, median fusion": Case(
        "clips seeds",
        lambda inputs: partial(rpl_jax.load(inputs.median_model).identify, inputs.test),
    ),
    "verify": Case(
        "clips", _call_method("verify", "target-1"), "verify {0.model} target-1 {0.test}"
    ),
    "evaluate": Case("clips speakers", _call_method("evaluate"), "evaluate {0.model} {0.test}"),
    "evaluate, report and scores": Case(
        "clips seeds",
        _prepare_report,
        "evaluate {0.model} {0.test} --report {1}.html --scores {1}.txt",
    ),
    "save": Case("speakers seeds", partial(_prepare_saving, "save", "")),
    "load": Case(
        "speakers seeds", lambda inputs: partial(rpl_jax.load, inputs.model), "info {0.model}"
    ),
    "export": Case(
        "seeds", partial(_prepare_saving, "export", ".npz"), "export {0.model} -o {1}.npz"
    ),
    "distill": Case(
        "speakers",
        lambda inputs: partial(rpl_jax.load(inputs.model).distill, steps=200, mixtures=5000),
        "distill {0.model} --set steps=200 --set mixtures=5000 -o {1}",
    ),
    "timeline": Case(
        "seconds",
        lambda inputs: partial(rpl_jax.load(inputs.audio_model).timeline, inputs.recording),
        "timeline {0.audio_model} {0.recording}",
    ),
    "augment": Case(
        "seconds",
        lambda inputs: partial(
            rpl_jax.embed_augmented, inputs.audio_directory, encoder="logmel", cache=False
        ),
        "synthesize augment {0.audio_directory} -o {1}",
        Sizes(seconds=9),
    ),
    "sweep": Case(
        "splits points seeds",
        lambda inputs: partial(_run_sweep, inputs),
        SWEEP_COMMAND,
        SWEEP_SIZES,
    ),
    "sweep, saving": Case(
        "points",
        lambda inputs: lambda: _run_sweep(inputs, _generate_output_path()),
        sizes=SWEEP_SIZES,
    ),
    "sweep, resuming": Case(
        "points",
        lambda inputs: partial(_run_sweep, inputs, _save_sweep(inputs)),
        sizes=SWEEP_SIZES,
    ),
    "sweep, table and report": Case("points", _prepare_results, sizes=SWEEP_SIZES),
    "analyze_model": Case(
        "seeds clips",
        lambda inputs: partial(rpl_jax.analyze_model, rpl_jax.load(inputs.model), inputs.test),
        # With fewer seeds, there are fewer distinct subsets than the analysis draws.
        sizes=Sizes(seeds=12),
    ),
    "analyze_outputs": Case("members rows", _prepare_output_analysis, sizes=Sizes(members=12)),
    "members": Case("members rows steps", _prepare_bootstrap),
    "successive halving": Case(
        "members steps", partial(_prepare_rule, ensemble.SuccessiveHalving(first_step=20))
    ),
    "population-based training": Case(
        "members steps",
        partial(_prepare_rule, ensemble.PopulationBasedTraining({"learning_rate": (1e-4, 0.1)})),
    ),
    "logging": Case("members steps", _prepare_logging),
    "stream": Case("members steps", _prepare_stream),
    "run, saving and resuming": Case("members", _prepare_resuming),
    "Trained.save and load": Case("members", _prepare_result_files),
}


def measure_growth(case_names: Sequence[str], *, has_commands: bool) -> Iterator[Growth]:
    """Yield a result for each size of each of `case_names`. It changes the process's settings."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        # The commands then load the programs that the calls in Python have compiled.
        os.environ.update(
            RPL_CACHE_DIR=str(CACHE_DIRECTORY.absolute()), JAX_COMPILATION_CACHE_DIR=""
        )
        jax.config.update("jax_compilation_cache_dir", None)
        rpl_jax.use_compilation_cache()
        warnings.simplefilter("ignore", rpl_jax.RplWarning)
        get_inputs = cache(Inputs)
        for name in case_names:
            case = CASES[name]
            command = case.command if has_commands else None
            usual_inputs = get_inputs(case.sizes)
            usual_workload = case.prepare(usual_inputs)
            usual_workload()  # The first call imports modules.
            python_seconds = _time_workload(usual_workload)
            for size_name in case.size_names.split():
                size = getattr(case.sizes, size_name)
                inputs = get_inputs(case.sizes._replace(**{size_name: SCALE * size}))
                seconds = python_seconds, _time_workload(case.prepare(inputs))
                command_seconds = None
                if command:
                    usual_seconds = _time_command(command, usual_inputs)
                    command_seconds = usual_seconds, _time_command(command, inputs)
                    command = None
                yield Growth(name, f"{size:,} {size_name}", seconds, command_seconds)


def measure_cases(quick: bool) -> list[Row]:
    """Return rows whose peer is the larger size, without the commands if `quick` is set."""
    return run_in_subprocess(_list_rows, not quick)


def _list_rows(has_commands: bool) -> list[Row]:
    rows = []
    for growth in measure_growth(list(CASES), has_commands=has_commands):
        for prefix, seconds in ("", growth.python_seconds), ("rpl: ", growth.command_seconds):
            if seconds:
                case = f"{prefix}{growth.case}, {growth.size} against {SCALE}×"
                rows.append(build_row(case, Timing(0, seconds[0], 0), seconds[1]))
    return rows


def _time_workload(workload: Workload) -> float:
    """Return the best time of the calls of `workload` that add no program to the cache."""
    seconds: list[float] = []
    while sum(seconds) < MIN_TIMED_SECONDS:
        cached_paths = set(CACHE_DIRECTORY.glob("compiled/*"))
        call_seconds = timeit(workload, number=1)
        if set(CACHE_DIRECTORY.glob("compiled/*")) == cached_paths:
            seconds.append(call_seconds)
    return min(seconds)


def _time_command(command: str, inputs: Inputs) -> float:
    arguments = command.format(inputs, _generate_output_path()).split()

    def run_command() -> None:
        rpl_path = Path(sys.executable).with_name("rpl")
        process = subprocess.run([rpl_path, *arguments], capture_output=True, text=True)
        # The status of `verify` is 3 if it rejects a clip.
        if process.returncode not in (0, 3):
            raise click.ClickException(f"rpl {' '.join(arguments)}: {process.stderr}")

    return timeit(run_command, number=1)


def _format_seconds(seconds: tuple[float, float] | None) -> list[str]:
    if seconds is None:
        return [""] * 3
    usual, scaled = seconds
    return [f"{usual:.3f} s", f"{scaled:.3f} s", f"{scaled / usual:.1f}"]


@click.command(help=f"{__doc__}\nEach PREFIX selects the cases whose names start with it.")
@click.argument("prefixes", metavar="[PREFIX]...", nargs=-1)
@click.option("--commands/--no-commands", "has_commands", default=True, help="Time `rpl` too.")
def main(prefixes: tuple[str, ...], has_commands: bool) -> None:
    case_names = [name for name in CASES if name.startswith(prefixes or "")]
    if not case_names:
        raise click.UsageError(f"no case starts with PREFIX; the cases are {'; '.join(CASES)}")
    titles = f"{SCALE}×", "ratio"
    click.echo(ROW_FORMAT.format("case", "usual size", "Python", *titles, "command", *titles))
    for name, size, *timings in measure_growth(case_names, has_commands=has_commands):
        cells = [cell for seconds in timings for cell in _format_seconds(seconds)]
        click.echo(ROW_FORMAT.format(name, size, *cells).rstrip())


if __name__ == "__main__":
    main()
