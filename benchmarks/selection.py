"""Compare the CPU time of selection with that of enrolling 30 and 1,000 `paper` seeds.

For 1,000 seeds, the points are random and the enrolment time is extrapolated from 30 seeds.
"""

import time
from functools import partial

import rpl_jax

from .harness import Workload
from .workloads import prepare_selection

ENROLLED_SEED_COUNT = 30


def measure_cpu_seconds(workload: Workload) -> float:
    """Return the CPU time of all threads in the second call of `workload`."""
    workload()
    start = time.process_time()
    workload()
    return time.process_time() - start


def main() -> None:
    targets, negatives, _ = rpl_jax.simulated_speakers(test_clips=1)
    enroll = partial(rpl_jax.enroll, targets, negatives, recipe="paper", seeds=ENROLLED_SEED_COUNT)
    seconds_per_seed = measure_cpu_seconds(enroll) / ENROLLED_SEED_COUNT
    table = [("seeds", "enrolment, s", "selection, s", "share")]
    for seed_count in ENROLLED_SEED_COUNT, 1000:
        enrolment_seconds = seed_count * seconds_per_seed
        seconds = measure_cpu_seconds(prepare_selection(seed_count))
        share = seconds / enrolment_seconds
        table.append(
            (f"{seed_count:,}", f"{enrolment_seconds:.1f}", f"{seconds:.3f}", f"{share:.2%}")
        )
    print(rpl_jax.table_text(table))


if __name__ == "__main__":
    main()
