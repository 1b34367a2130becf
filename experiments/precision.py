"""Measure the accuracy cost of TF32 and bfloat16, on any machine.

An accelerator's arithmetic is emulated: the operands of each product, including those of the
gradients, are rounded as the accelerator would round them. Convolutions use TF32 in both cases, as
on a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING
from unittest.mock import patch

import click
import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

import rpl_jax

if TYPE_CHECKING:
    from option_types import Precision

EXPONENT_BITS = 8
TF32_MANTISSA_BITS = 10
BFLOAT16_MANTISSA_BITS = 7
PRECISIONS: tuple["Precision", ...] = ("float32", "tf32", "bfloat16")
UNBATCHED_PLACEMENT = rpl_jax.Placement(width=1)


def wrap_bind(primitive: Primitive) -> Callable[..., jax.Array]:
    """Return a replacement for `primitive.bind` that rounds its operands first."""
    bind = primitive.bind

    def bind_rounded(*operands: jax.Array, precision: object, **params: object) -> jax.Array:
        is_bfloat16 = precision == lax.DotAlgorithmPreset.BF16_BF16_F32
        is_tf32 = precision == (lax.Precision.HIGH, lax.Precision.HIGH)
        if is_bfloat16 or is_tf32:
            uses_bfloat16 = is_bfloat16 and primitive is lax.dot_general_p
            mantissa_bits = BFLOAT16_MANTISSA_BITS if uses_bfloat16 else TF32_MANTISSA_BITS
            operands = tuple(
                lax.reduce_precision(operand, EXPONENT_BITS, mantissa_bits) for operand in operands
            )
        return bind(*operands, precision=precision, **params)

    return bind_rounded


@contextmanager
def emulate_accelerator() -> Iterator[None]:
    """Round the operands of matrix products and convolutions within the context."""
    with (
        patch.object(lax.dot_general_p, "bind", wrap_bind(lax.dot_general_p)),
        patch.object(lax.conv_general_dilated_p, "bind", wrap_bind(lax.conv_general_dilated_p)),
        rpl_jax.record_programs(as_accelerator=True),
    ):
        yield


def measure_encoder(audio: tuple[str, str], encoder: str, weights: str | None) -> list[list[str]]:
    """Return the table of each precision's largest embedding change and cosine EER on `audio`."""

    def embed_audio(precision: "Precision") -> list[rpl_jax.Table]:
        return [
            rpl_jax.embed(
                source,
                encoder=encoder,
                weights=weights,
                cache=False,
                precision=precision,
                placement=UNBATCHED_PLACEMENT,
            )
            for source in audio
        ]

    tables = {
        "float32": embed_audio("float32"),
        "bfloat16 on this machine": embed_audio("bfloat16"),
    }
    with emulate_accelerator():
        tables["tf32, imitated"] = embed_audio("tf32")
        tables["bfloat16, imitated"] = embed_audio("bfloat16")
    _, reference = tables["float32"]
    reference_norms = np.linalg.norm(reference.embeddings, axis=1)
    rows = [["encoder", "largest change %", "cosine's EER %"]]
    for name, (targets, test) in tables.items():
        changes = np.linalg.norm(test.embeddings - reference.embeddings, axis=1) / reference_norms
        eer = rpl_jax.enroll(targets, recipe="cosine").evaluate(test)["eer"]
        rows.append([name, *format_percentages(changes.max(), eer)])
    return rows


def format_percentages(*fractions: float) -> list[str]:
    """Format each of `fractions` as a percentage with two decimals."""
    return [f"{100 * fraction:.2f}" for fraction in fractions]


@click.command(cls=rpl_jax.Command, help=__doc__)
@click.argument("data")
@click.option("--audio", nargs=2, metavar="TARGETS TEST", help="Clips to measure the encoder on.")
@click.option("--encoder", default="campplus", show_default=True)
@click.option("--weights", metavar="PATH", help="The encoder's checkpoint.")
@click.option(
    "--splits", "split_count", default=3, show_default=True, help="Splits of DATA to train on."
)
@click.option("--recipe", "recipes", multiple=True, default=["paper", "robust"], show_default=True)
@click.option("--seeds", default=30, show_default=True)
def main(
    data: str,
    audio: tuple[str, str] | None,
    encoder: str,
    weights: str | None,
    split_count: int,
    recipes: tuple[str, ...],
    seeds: int,
) -> None:
    # Emulated programs must not enter the persistent cache.
    jax.config.update("jax_enable_compilation_cache", False)
    splits = rpl_jax.as_splits(data, splits=split_count)
    rows = []
    for precision in PRECISIONS:
        with emulate_accelerator():
            summary = rpl_jax.sweep(
                splits, recipes, seeds=seeds, precision=precision, placement=UNBATCHED_PLACEMENT
            ).summary()
        final_stages = {line["method"]: line for line in summary}
        for method, line in final_stages.items():
            errors = format_percentages(line["eer"], line["open_set_error"])
            rows.append([method, precision, *errors])
    rows.sort(key=lambda row: row[0])
    print(rpl_jax.table_text([["training", "precision", "EER %", "open-set error %"], *rows]))
    if audio:
        print(f"\n{rpl_jax.table_text(measure_encoder(audio, encoder, weights))}")


if __name__ == "__main__":
    main()
