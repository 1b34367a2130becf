import subprocess
import sys

import pytest
from click.testing import CliRunner

import rpl_jax
from rpl_jax.cli.main import main

# Runs `rpl`, and prints whether it found the model's lock held or went on to load the model.
INSTRUMENTED_RPL = """
import faulthandler
import filelock
import rpl_jax
from rpl_jax.cli.main import run

model_lock = rpl_jax.model_lock
load = rpl_jax.load

def probe_lock(path):
    try:
        filelock.FileLock(f"{path}/.lock").acquire(timeout=0).lock.release()
    except filelock.Timeout:
        print("blocked", flush=True)
    return model_lock(path)

def load_and_report(path):
    model = load(path)
    print("loaded", flush=True)
    return model

rpl_jax.model_lock = probe_lock
rpl_jax.load = load_and_report
faulthandler.dump_traceback_later(300, exit=True)  # A deadlock fails the test.
run()
"""


@pytest.fixture(scope="session")
def rpl():
    """A function that runs `rpl` in this process and checks its exit status."""

    def run_command(command_line, *extra_arguments, status=0):
        arguments = [*command_line.split(), *map(str, extra_arguments)]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command


@pytest.fixture
def overlapping_updates(rpl, monkeypatch):
    """A function that starts a second update, in another process, during a first update.

    The first update pauses between its load and its save until the second has either blocked on
    the lock or loaded the stale model. Without the lock, one update is therefore always lost.
    """

    def run_updates(first_command_line, second_command_line):
        save = rpl_jax.Model.save
        processes = []
        events = []

        def start_second_update_and_save(model, *arguments, **options):
            command = [sys.executable, "-c", INSTRUMENTED_RPL, *second_command_line.split()]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            processes.append(process)
            events.append(process.stdout.readline().strip())
            save(model, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(rpl_jax.Model, "save", start_second_update_and_save)
            rpl(first_command_line)
        (process,) = processes
        process.communicate()
        assert process.returncode == 0
        assert events == ["blocked"]

    return run_updates
