"""The commands and their flags."""

import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

import anygemm as ag
from anygemm.bench.case_table import select_cases
from anygemm.bench.cases import Device
from anygemm.bench.chart import write_chart
from anygemm.bench.run import run_bench
from anygemm.cli import files
from anygemm.cli.info import describe, has_gpu
from anygemm.cli.quantize import Flags, quantize_model
from anygemm.cli.search import search
from anygemm.console.output import check_output
from anygemm.console.streams import complain, guarded_output
from anygemm.console.terminal import show
from anygemm.contract.descriptor import Activation, BitOp
from anygemm.errors import Error

app = typer.Typer(
    help="One fast matrix multiply for every number format from 1 bit to 64.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def info() -> None:
    """Show the devices, instruction sets and formats."""
    show(*describe())


@app.command()
def matmul(
    a: Annotated[str, typer.Argument(metavar="A", help="A file that holds [..., M, K].")],
    b: Annotated[str, typer.Argument(metavar="B", help="A file that holds [..., K, N].")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="D", help="A .npy or .safetensors file to write.")],
    a_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="What A's bytes hold, such as bin or int4, packed along rows.")
    ] = None,
    b_format: Annotated[str | None, typer.Option(metavar="FORMAT", help="The same for B.")] = None,
    transpose_b: Annotated[bool, typer.Option("--transpose-b", help="B is stored as [..., N, K].")] = False,
    bit_op: Annotated[BitOp | None, typer.Option(help="How bits meet; xor gives Hamming distances.")] = None,
    alpha: Annotated[float | None, typer.Option(help="Multiply the product by this.")] = None,
    bias: Annotated[str | None, typer.Option(metavar="FILE", help="Then add this vector to each row.")] = None,
    activation: Annotated[Activation | None, typer.Option(help="Then apply this.")] = None,
    out_format: Annotated[str | None, typer.Option(metavar="FORMAT", help="Then round to this format.")] = None,
    device: Annotated[str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.")] = "cpu",
    force: Annotated[bool, typer.Option("--force", help="Replace D if it exists.")] = False,
) -> None:
    """Multiply two arrays from .npy or .safetensors files.

    Choose one tensor of several as FILE.safetensors:NAME.
    """
    files.check_suffix(output)
    check_output(output, force=force, inputs=[files.locate(source).path for source in (a, b, bias) if source])
    left, right = files.load(a, a_format), files.load(b, b_format)
    result = ag.matmul(
        left,
        right.mT if transpose_b and len(right.shape) > 1 else right,
        alpha=alpha,
        bias=None if bias is None else files.load(bias),
        activation=activation,
        out_format=out_format,
        bit_op=bit_op,
        device=device,
    )
    show(f"{output}: {files.save(output, result)}")


@app.command()
def quantize(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A .safetensors file, or a model's folder.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="The file, or the new folder, to write.")],
    format: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="Such as int4, int8, fp8, mxfp4 or nvfp4.")
    ] = "int4",
    block: Annotated[
        str | None, typer.Option(metavar="ROWS,COLUMNS", help="What shares a scale: 1,128 by default; 1,-1 for a row.")
    ] = None,
    zero_point: Annotated[bool, typer.Option("--zero-point", help="Give each block a zero point too.")] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Keep tensors such as lm_head. May be repeated.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file OUT if it exists.")] = False,
    scale_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="That of the scales, such as float16; float32 by default.")
    ] = None,
    method: Annotated[
        Literal["absmax", "search"], typer.Option(help="How scales are chosen. Searching loses less, and takes longer.")
    ] = "absmax",
    calibration: Annotated[
        Path | None, typer.Option(metavar="TEXT", help="Round so as to change the outputs least on this text file.")
    ] = None,
    tokens: Annotated[int, typer.Option(metavar="COUNT", min=1, help="How much of that text to use.")] = 32768,
    embeddings: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Also quantize the embeddings, and a head tied to them.")
    ] = None,
    export: Annotated[
        bool, typer.Option("--export", help="Write a compressed-tensors folder, which opens with no anygemm.")
    ] = False,
    device: Annotated[str, typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Quantize the weight matrices of a model, and print the size and error of each."""
    rounding = format, block, zero_point, scale_format, method
    flags = Flags(*rounding, skip or (), embeddings, calibration, tokens, export, device, force)
    show(quantize_model(source, destination, flags))


app.command()(search)


@app.command()
def bench(
    device: Annotated[Device | None, typer.Option(help="By default the GPU if there is one, else the CPU.")] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Run the cases whose names contain TEXT. May be repeated.")
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="PATH", help="Also write the results there.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Keep the other cases that the --json file holds.")] = False,
    chart: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Time nothing; draw the stored results into this .svg file.")
    ] = None,
    results: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="What --chart draws: benchmarks/results by default.")
    ] = None,
) -> None:
    """Time anygemm beside the installed peers and the hardware limit."""
    if chart and (device or only or json or merge):
        raise typer.BadParameter("--chart times nothing, so it goes with no flag but --results")
    if results and not chart:
        raise typer.BadParameter("--results names what --chart draws; to store results, use --json PATH")
    if merge and not json:
        raise typer.BadParameter("--merge needs --json PATH, the file to merge into")
    if chart:
        return write_chart(results or Path("benchmarks/results"), chart)
    device = device or ("cuda" if has_gpu() else "cpu")
    if json:
        check_output(json, force=True)
    if not run_bench(device, select_cases(device, only or ()), json, merge=merge):
        raise typer.Exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a letter of a file's name.
    try:
        with guarded_output(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(message)
            app(arguments, prog_name="anygemm")
    except (Error, MemoryError) as error:
        complain(str(error) or "out of memory")
        sys.exit(1)
