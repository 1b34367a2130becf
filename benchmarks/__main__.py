"""Time rpl_jax against its peers on this machine: print a table, write JSON and draw a plot."""

import json
from pathlib import Path

import click

import rpl_jax

from .harness import Row
from .sections import Suite

DEFAULT_SECTIONS = (
    "training",
    "models",
    "sizes",
    "commands",
    "scoring",
    "storage",
    "scaling",
    "engine",
    "encoders",
    "transformer",
    "features",
    "recordings",
)
COMPILED_ROW_FORMAT = "{:<34}{:>6}{:>9}{:>14}{:>11}{:>12}"
TIMED_ROW_FORMAT = "{:<58}{:>12}{:>12}{:>8}{:>9}{:>9}{:>8}"
EXISTING_PATH = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("sections", nargs=-1, type=click.Choice([*DEFAULT_SECTIONS, "h100", "gpu"]))
@click.option("--quick", is_flag=True, help="Shorter training and smaller inputs.")
@click.option("--max-seeds", default=1000, show_default=True, help="The largest ensemble.")
@click.option(
    "--audio", type=EXISTING_PATH, help="Labelled speech, for `encoders` and `recordings`."
)
@click.option(
    "--weights", type=EXISTING_PATH, help="The CAM++ checkpoint, to time `rpl identify` too."
)
@click.option(
    "--onnx", type=EXISTING_PATH, help="CAM++ as an ONNX model, to time ONNX Runtime too."
)
@click.option(
    "--output", default="benchmark", show_default=True, help="Stem of the .json and .png."
)
def main(
    sections: tuple[str, ...],
    quick: bool,
    max_seeds: int,
    audio: Path | None,
    weights: Path | None,
    onnx: Path | None,
    output: str,
) -> None:
    if "gpu" in sections:
        if len(sections) > 1:
            raise click.UsageError("the gpu report needs the card to itself; run it alone")
        from .gpu import print_report

        print_report(quick)
        return
    suite = Suite(quick=quick, audio=audio, weights=weights, onnx=onnx, max_seeds=max_seeds)
    hardware = suite.hardware
    click.echo(
        f"JAX {hardware['jax']}, {hardware['devices']} × {hardware['device']}, {hardware['cores']} "
        f"cores ({hardware['vector_extension']}), {hardware['peak_flops'] / 1e9:,.0f} GFLOP/s on a "
        "large float32 matrix product"
    )
    rows: list[Row] = []
    for section in sections or DEFAULT_SECTIONS:
        click.echo(f"\n{format_header(section)}")
        format_row = format_compiled_row if section == "h100" else format_timed_row
        for measurement in suite.measure_section(section):
            row: Row = {"section": section, **measurement, "ratio": compute_speedup(measurement)}
            rows.append(row)
            click.echo(format_row(row))
            Path(f"{output}.json").write_text(json.dumps({**hardware, "rows": rows}, indent=1))
    scaling_rows = [row for row in rows if "series" in row]
    if scaling_rows:
        plot_throughput(scaling_rows, f"{output}.png")


def compute_speedup(row: Row) -> float | None:
    """Return the speedup of rpl_jax over the peer in `row`; units other than "s" are rates."""
    peer = row.get("peer")
    if not peer:
        return None
    return peer / row["ours"] if row["unit"] == "s" else row["ours"] / peer


def format_header(section: str) -> str:
    """Return the header line of the table for `section`."""
    if section == "h100":
        return COMPILED_ROW_FORMAT.format(
            "h100, compiled only", "cards", "kernels", "MB touched", "MB held", "exchanges"
        )
    return TIMED_ROW_FORMAT.format(section, "rpl_jax", "peer", "ratio", "cold", "of peak", "memory")


def format_timed_row(row: Row) -> str:
    """Return the table line for `row`, with empty cells for missing values."""
    number_format = "{:.3g}" if row["ours"] < 1000 else "{:,.0f}"
    measurement_format = f"{number_format} {row['unit']}"
    peak_bytes = row.get("peak_bytes") or 0
    columns = [
        (measurement_format, row["ours"]),
        (measurement_format, row["peer"]),
        ("{:.2f}×", row["ratio"]),
        ("{:.3g} s", row["cold_seconds"]),
        ("{:.0%}", row.get("share_of_peak")),
        ("{:.1f} GB", peak_bytes / 1e9),
    ]
    cells = [template.format(value) if value else "" for template, value in columns]
    return TIMED_ROW_FORMAT.format(row["case"], *cells)


def format_compiled_row(row: Row) -> str:
    """Return the table line for a `row` of the h100 section."""
    case = f"{row['case']}, a step" if row["is_step"] else row["case"]
    megabytes = [f"{size / 1e6:,.0f}" for size in (row["moved_bytes"], row["memory_bytes"])]
    return COMPILED_ROW_FORMAT.format(
        case, row["cards"], row["kernels"], *megabytes, row["exchanges"]
    )


def plot_throughput(rows: list[Row], path: str) -> None:
    """Save a plot of the throughput of each series in `rows` to `path`."""
    points = [("rpl_jax", row, row["ours"]) for row in rows]
    points += [("stacked PyTorch", row, row["peer"]) for row in rows if row["peer"]]
    curves: dict[str, list[tuple[int, float]]] = {}
    for library, row, seconds in points:
        curves.setdefault(f"{library}: {row['series']}", []).append((row["seeds"], seconds))
    rpl_jax.plots.throughput(curves).savefig(path, dpi=120)


if __name__ == "__main__":
    main()
