"""The `rpl` command group, and the setup and error handling that its commands share."""

import atexit
import gc
import logging
import os
import sys
import warnings
from contextlib import suppress
from functools import cache

import click

from rpl_jax.cli.bench import benchmark_recipe
from rpl_jax.cli.cache import manage_cache
from rpl_jax.cli.compare import compare_recipes
from rpl_jax.cli.demo import run_demo
from rpl_jax.cli.embed import embed_audio
from rpl_jax.cli.enroll import enroll_speakers
from rpl_jax.cli.evaluate import evaluate_model
from rpl_jax.cli.export import export_model
from rpl_jax.cli.identify import identify_clips, verify_speaker
from rpl_jax.cli.info import describe_model
from rpl_jax.cli.prepare import prepare_task
from rpl_jax.cli.recipes import list_recipes
from rpl_jax.cli.score import score_trials
from rpl_jax.cli.synthesize import synthesize_speech
from rpl_jax.cli.timeline import diarize_recordings
from rpl_jax.cli.update import (
    adapt_model,
    add_clips,
    calibrate_model,
    distill_model,
    refit_model,
    remove_speakers,
)
from rpl_jax.core.progress import show_progress
from rpl_jax.core.text import escape_control_characters
from rpl_jax.core.writing import protect_inputs
from rpl_jax.errors import InputError, RplWarning

# The numbers of new objects that trigger the first garbage collection, and each later one.
_STARTUP_OBJECT_COUNT = 500_000
_COLLECTION_THRESHOLD = 50_000
_ENVIRONMENT_DEFAULTS = {
    # OpenBLAS's threads spin for 2**n cycles after each call, on the cores that XLA needs next.
    "OPENBLAS_THREAD_TIMEOUT": "20",
    # Recording a Python traceback for each operation slows the lowering of every program.
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
}


class Command(click.Command):
    """A click command that behaves like those of `rpl`.

    It caches compiled programs, shows progress bars, and prints each error and warning as a
    single line. Use it as `@click.command(cls=rpl_jax.Command)`.
    """

    def invoke(self, context: click.Context) -> object:
        from rpl_jax.core.compilation_cache import use_compilation_cache
        from rpl_jax.core.machine import (
            disable_gpu_preallocation,
            is_out_of_memory,
            mute_cpu_fallback_log,
        )

        @cache
        def echo_warning_once(text: str) -> None:
            with suppress(BrokenPipeError):
                click.echo(f"Warning: {escape_control_characters(text)}", err=True)

        with show_progress(), protect_inputs(), mute_cpu_fallback_log(), warnings.catch_warnings():
            warnings.simplefilter("always", RplWarning)
            warnings.showwarning = lambda message, *_, **__: echo_warning_once(str(message))
            use_compilation_cache()
            disable_gpu_preallocation()
            try:
                return super().invoke(context)
            except BrokenPipeError:
                raise
            except (InputError, OSError) as error:
                raise click.ClickException(escape_control_characters(str(error))) from error
            except (MemoryError, RuntimeError, ValueError) as error:
                if not is_out_of_memory(error):
                    raise
                raise click.ClickException(
                    "out of memory; lower the number of seeds or clips"
                ) from error


class _Group(Command, click.Group):
    """A click group that applies the behaviour of `Command` to each subcommand."""


@click.group(
    cls=_Group,
    commands=[
        adapt_model,
        add_clips,
        benchmark_recipe,
        calibrate_model,
        compare_recipes,
        describe_model,
        diarize_recordings,
        distill_model,
        embed_audio,
        enroll_speakers,
        evaluate_model,
        export_model,
        identify_clips,
        list_recipes,
        manage_cache,
        prepare_task,
        refit_model,
        remove_speakers,
        run_demo,
        score_trials,
        synthesize_speech,
        verify_speaker,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="rpl_jax")
def main() -> None:
    """Enrol speakers from a few clips each, then identify new clips or reject them as unknown."""


def run() -> None:
    """Configure the process and run the `rpl` command. This is the console script."""
    # When a save or a load fails, each Orbax thread would add a traceback to the one-line error.
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread" not in str(record.msg))
    sys.unraisablehook = _report_unraisable_exception
    # Importing JAX creates many long-lived objects, and collecting over them costs half a second.
    gc.set_threshold(_STARTUP_OBJECT_COUNT)
    gc.callbacks.append(_end_startup_collection_delay)
    for name, value in _ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    atexit.register(gc.freeze)
    main(prog_name="rpl")


def _end_startup_collection_delay(phase: str, info: dict[str, int]) -> None:
    """Restore frequent garbage collections once the first one has run."""
    gc.set_threshold(_COLLECTION_THRESHOLD)


def _report_unraisable_exception(unraisable: "sys.UnraisableHookArgs") -> None:
    """Pass `unraisable` to the default hook, unless it comes from a closed event loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
