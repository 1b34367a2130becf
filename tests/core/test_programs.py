"""Programs compile concurrently, overlap with other work, and load from disk ahead of use."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier, current_thread, main_thread

import jax
import numpy as np
import pytest

from rpl_jax.core import background, compilation_cache, compiler_options, programs
from rpl_jax.core.background import overlap_with_compilation
from rpl_jax.core.compiler_options import CompilerHint
from rpl_jax.core.programs import Program


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    for module in background, compilation_cache:
        monkeypatch.setattr(module, "count_usable_cores", lambda: 2)


def create_program(**options):
    """Return a program that is in no cache, since its function is a new object."""
    return Program(lambda shared, x: 2 * x, (), (), jax.devices()[:1], **options)


def test_different_programs_compile_concurrently_and_each_once(monkeypatch):
    barrier = Barrier(2, timeout=60)
    compiled_shapes = []

    def compile_together(compile_trace, traced):
        compiled_shapes.append(traced.out_info.shape)
        barrier.wait()
        return compile_trace(traced)

    monkeypatch.setattr(
        programs, "_compile_trace", partial(compile_together, programs._compile_trace)
    )
    with ThreadPoolExecutor(4) as executor:
        results = executor.map(create_program(), map(np.ones, (1, 2, 1, 2)))
    assert [result.tolist() for result in results] == [[2], [2, 2]] * 2
    assert sorted(compiled_shapes) == [(1,), (2,)]


def test_a_background_task_runs_once_and_only_during_a_compilation():
    threads = []

    def record_thread_and_fail():
        threads.append(current_thread())
        raise RuntimeError

    program = create_program()
    for _ in range(2):
        with overlap_with_compilation(record_thread_and_fail):
            program(np.ones(1))
            program(np.ones(2))
    assert len(threads) == 1 and threads[0] is not main_thread()


@pytest.mark.parametrize(
    ("extension", "hints", "uses_eigen"),
    [
        ("AVX2", CompilerHint.SMALL_BATCHES, True),
        ("AVX-512", CompilerHint.SMALL_BATCHES, False),
        ("AVX2", CompilerHint.SHORT_RUN, False),
        ("arm64", CompilerHint.SINGLE_THREAD, True),
    ],
)
def test_hints_select_options_that_xla_accepts(extension, hints, uses_eigen, monkeypatch):
    monkeypatch.setattr(compiler_options, "get_vector_extension", lambda: extension)
    program = create_program(hints=hints)
    options = dict(program._compiler_options)
    assert (compiler_options.EIGEN_OPTIONS.items() <= options.items()) == uses_eigen
    np.testing.assert_array_equal(program(np.ones(1)), create_program()(np.ones(1)))


def test_a_prefetched_program_serves_only_its_own_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setenv("RPL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compilation_cache, "_is_cache_enabled", lambda: True)

    def load_scaling(factor):
        def compile_scaling(name):
            return jax.jit(lambda x: factor * x).lower(np.float32(1)).compile()

        return compilation_cache.load_or_compile(
            "scale", str(factor), jax.devices()[:1], compile_scaling
        )

    load_scaling(1021)
    compilation_cache.prefetch_program("scale")
    (future,) = compilation_cache._prefetched_programs.values()
    assert load_scaling(1031)(np.float32(1)) == 1031
    assert load_scaling(1021) is future.result()
    assert future.result()(np.float32(1)) == 1021
