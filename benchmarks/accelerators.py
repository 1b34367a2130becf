"""Compile every program for H100 GPUs, without the hardware, execution or autotuning.

It needs JAX's CUDA plugin and `ptxas`. A real GPU may choose other matrix kernels.
"""

import math
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from jax.experimental import topologies

import rpl_jax
from rpl_jax.recipes import Paper, Transformer

from . import user_models
from .encoders import EncoderOptions, write_checkpoints
from .harness import Row, Workload
from .transformer import generate_frame_clips

H100 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
# Patterns in the text of a compiled HLO module.
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-|reduce-scatter)[\w-]*\(")
COMPUTATION = re.compile(r"^(ENTRY|%\S+) .*?\{\n(.*?)^\}", re.S | re.M)
LOOP_BODY_NAME = re.compile(r"body=(%[\w.\-]+)")
INSTRUCTION = re.compile(r"(%\S+) = (.*?) ([\w\-]+)\((.*?)\)")
OPERAND = re.compile(r"%[\w.\-]+")
ARRAY_SHAPE = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
KERNEL_OPERATIONS = ("fusion", "custom-call", "copy")

# The names under which `record_programs` lists the library's programs.
TRAINING_PROGRAM = "train_seed_batch"
SELECTION_PROGRAM = "compute_eigenvalues"
FUSION_PROGRAM = "fuse_block"
ENCODER_PROGRAM = "encode"
SEEDS = 30
USER_MLP = user_models.CASES["wide MLP"]._replace(
    optimizer=optax.sgd(0.01, momentum=0.9), row_count=64
)


def measure_cases(device_count: int, quick: bool) -> list[Row]:
    """Compile each case for `device_count` GPUs, and return its costs."""
    # Programs are recorded on as many CPU devices, so this function needs a new process.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    jax.devices()  # Loads the plugin.
    devices = topologies.get_topology_desc(
        "h100", "cuda", target_config=H100, topology=f"1x1x{device_count}"
    ).devices
    rows: list[Row] = []
    for case, program_name, workload in _generate_cases(device_count, quick):
        with rpl_jax.record_programs(as_accelerator=True) as programs:
            workload()
        program = [recorded for recorded in programs if recorded.name == program_name][-1]
        compiled = program.jit(devices).lower(*program.shapes).compile()
        rows.append({"case": case, "cards": device_count, **count_costs(compiled)})
    if device_count == 1:
        rows.append(
            {"case": "a user's MLP, plain JAX", "cards": 1, **_count_plain_costs(devices[0])}
        )
    return rows


def count_costs(compiled: jax.stages.Compiled) -> Row:
    """Count the kernels and memory traffic of one main-loop iteration, or of all of `compiled`."""
    text = compiled.as_text() or ""
    computations = dict(COMPUTATION.findall(text))
    loop_bodies = [computations[name] for name in LOOP_BODY_NAME.findall(text)]
    body = max(loop_bodies, key=len) if loop_bodies else computations["ENTRY"]
    result_bytes = {}
    kernel_count = 0
    moved_bytes = 0
    for name, shape, operation, operands in INSTRUCTION.findall(body):
        result_bytes[name] = _count_bytes(shape)
        if operation in KERNEL_OPERATIONS:
            kernel_count += 1
            input_bytes = sum(result_bytes.get(operand, 0) for operand in OPERAND.findall(operands))
            moved_bytes += input_bytes + result_bytes[name]
    return {
        "kernels": kernel_count,
        "moved_bytes": moved_bytes,
        "is_step": bool(loop_bodies),
        "exchanges": len(COLLECTIVE.findall(text)),
        "memory_bytes": rpl_jax.ensemble.memory_of(compiled),
    }


def _generate_cases(device_count: int, quick: bool) -> Iterator[tuple[str, str, Workload]]:
    """Yield each case's title, the name of its program, and a workload that runs the program."""
    targets, negatives, test = rpl_jax.simulated_speakers(test_clips=200 * device_count)
    # The training step does not depend on the epoch count.
    paper = Paper(epochs=1)
    enroll = partial(rpl_jax.enroll, targets, negatives, seeds=SEEDS)
    enroll_paper = partial(enroll, recipe=paper)

    yield "paper", TRAINING_PROGRAM, enroll_paper
    user_job = user_models.create_job(USER_MLP)
    yield "a user's MLP", TRAINING_PROGRAM, partial(rpl_jax.ensemble.train, user_job, SEEDS)
    if quick:
        return
    validated_paper = paper.replace(keep_best=True, check_every=7)
    enroll_validated = partial(enroll, recipe=validated_paper, validation=test[::device_count])
    yield "paper, validated", "train_step_chunk", enroll_validated
    yield "robust", TRAINING_PROGRAM, partial(enroll, recipe="robust")
    frames = generate_frame_clips()
    enroll_frames = partial(rpl_jax.enroll, frames, recipe=Transformer(steps=3), seeds=SEEDS)
    yield "transformer", TRAINING_PROGRAM, enroll_frames
    splits = [rpl_jax.Split(targets, negatives, test[:500:5])]
    grid = {"learning_rate": [0.01, 0.03]}
    yield "sweep of paper, 2 rates", TRAINING_PROGRAM, partial(rpl_jax.sweep, splits, paper, grid)
    yield "selection", SELECTION_PROGRAM, enroll_paper
    yield "fused scores", FUSION_PROGRAM, lambda: enroll_paper().scores(test)
    with tempfile.TemporaryDirectory() as directory:
        for case, options in write_checkpoints(Path(directory)).items():
            yield case, ENCODER_PROGRAM, partial(_encode_noise, options, device_count)


def _count_plain_costs(device: jax.Device) -> Row:
    """Return the costs of a step of `USER_MLP` under a plain `jit(vmap(scan))` on `device`."""
    job = user_models.create_job(USER_MLP)
    training = user_models.build_plain_training(job, USER_MLP.optimizer)
    program = jax.jit(training, in_shardings=jax.sharding.make_single_device_sharding(device))
    with jax.default_matmul_precision(job.precision):
        return count_costs(program.lower(job.data, np.arange(SEEDS)).compile())


def _encode_noise(options: EncoderOptions, device_count: int) -> None:
    """Embed enough 10 s clips to put more than one row on each device."""
    clip = np.random.default_rng(0).normal(0, 0.1, 160_000)
    placement = rpl_jax.Placement(width=2 if device_count > 1 else None)
    rpl_jax.load_encoder(**options).embed([clip] * (2 * device_count + 1), placement=placement)


def _count_bytes(shape: str) -> int:
    """Return the total size of the arrays in an HLO `shape`, such as "(f32[8,3], pred[])"."""
    total = 0
    for bits, dimensions in ARRAY_SHAPE.findall(shape):
        element_bytes = int(bits) // 8 if bits else 1
        total += element_bytes * math.prod(int(size) for size in dimensions.split(",") if size)
    return total
