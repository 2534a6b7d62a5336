"""The suites, and the chart and tables that are made from stored results. The figures here are made up."""

import json
import random
import runpy
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from anygemm.bench.case_table import CASES, select_cases
from anygemm.bench.chart import bars_of
from anygemm.bench.report import as_record, as_suite_table
from anygemm.bench.results import merged, results_of, write_results
from anygemm.bench.row import Row
from anygemm.bench.suites import SUITES, random_shapes
from anygemm.bench.timing import Timing
from anygemm.cli import main
from anygemm.console.terminal import show
from anygemm.formats.table import Format

ROOT = Path(__file__).parents[1]
GENERATED = ("README.md", "docs/benchmarks.md", "benchmarks/chart.svg")
HEADING = {
    "date": "2000-01-01",
    "device": "cuda",
    "machine": {"name": "A GPU", "architecture": "sm_90a"},
    "versions": {},
}
SVG = "{http://www.w3.org/2000/svg}"


def results_with(cases, ratios, peer="rival"):
    rows = [
        Row(case, case.target, peer=ratio and peer, timing=Timing(1e-3, ratio and ratio * 1e-3, ratio))
        for case, ratio in zip(cases, ratios, strict=True)
    ]
    return results_of(HEADING, [as_record(row) for row in rows])


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["bench", *map(str, arguments)])
    return exit.value.code, capsys.readouterr().err


@pytest.fixture
def project(tmp_path):
    """A copy of the results and of what is made from them."""
    shutil.copytree(ROOT / "benchmarks/results", tmp_path / "benchmarks/results")
    (tmp_path / "docs").mkdir()
    for name in GENERATED:
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def publish(root):
    runpy.run_path(str(ROOT / "benchmarks/publish.py"))["publish"](root)


def test_each_suite_is_selected_by_its_name():
    assert [len(suite.cases) for suite in SUITES] == [27, 27, 24, 24, 24, 62]
    for suite in SUITES:
        assert select_cases("cuda", [suite.name]) == list(suite.cases)


@pytest.mark.parametrize(("format", "step"), [(Format.bfloat16, 8), (Format.e4m3, 16)])
def test_random_shapes_repeat_and_span_their_ranges(format, step):
    shapes = random_shapes(format)
    rows, sides = sorted(m for m, _, _ in shapes), sorted(side for shape in shapes for side in shape[1:])
    assert shapes == random_shapes(format)
    assert 1 <= rows[0] < 8 < 1024 < rows[-1] <= 8192
    assert 512 <= sides[0] < 1024 < 8192 < sides[-1] <= 16384
    assert {side % (2 * step) for side in sides} == {0, step}


def test_a_suite_has_a_geometric_mean_a_worst_shape_and_a_verdict(capsys):
    (summary,) = results_with(select_cases("cuda", ["suite int4"]), [4.0, 0.25, *[2.0, 0.5] * 11])["suites"]
    assert summary["ratio"] == pytest.approx(1)
    assert (summary["worst_ratio"], summary["worst_shape"], summary["meets_target"]) == (0.25, "16x6144x4096", False)
    show(as_suite_table([summary]))
    assert " ".join(capsys.readouterr().out.split()).endswith("rival 24 of 24 1.00x 1.05x MISSED 0.25x 16x6144x4096")


@pytest.mark.parametrize(("ratios", "mean"), [([None] * 24, None), ([None, *[2.0] * 23], 2)])
def test_a_suite_with_shapes_missing_gets_no_verdict(ratios, mean):
    (summary,) = results_with(select_cases("cuda", ["suite int4"]), ratios)["suites"]
    assert (summary["ratio"], summary["meets_target"]) == (pytest.approx(mean), None)


def test_a_merge_summarizes_old_and_new_shapes_together():
    cases = select_cases("cuda", ["suite int4"])
    (summary,) = merged(results_with(cases[:20], [1.0] * 20), results_with(cases[12:], [4.0] * 12))["suites"]
    assert (summary["ratio"], summary["meets_target"]) == (pytest.approx(2), True)


def test_the_chart_includes_the_worst_loss_to_a_peer_but_not_to_a_yardstick():
    cases = select_cases("cuda", ["float16 4096x4096x4096 row", "tf32", "int8 4096x4096x4096 against"])
    assert [bar.ratio for bar in bars_of(results_with(cases, [1.2, 0.7, 0.4]))] == [1.2, 0.4]
    assert [bar.ratio for bar in bars_of(results_with(cases, [1.2, 0.7, 0.4], peer="copy"))] == [1.2]


def test_bars_run_from_parity_on_a_logarithmic_scale_and_names_stay_text(tmp_path, capsys):
    cases, name = select_cases("cuda", ["bin 8192", "e4m3 8192x8192x8192 fast"]), "<script>&amp;\0</script>"
    write_results(tmp_path / "gpu.json", results_with(cases, [8.0, 0.5], peer=name))
    assert command(capsys, "--chart", tmp_path / "chart.svg", "--results", tmp_path) == (0, "")
    svg = ElementTree.parse(tmp_path / "chart.svg")
    ahead, behind = (svg.find(f"{SVG}rect[@class='{side}']").attrib for side in ("ahead", "behind"))
    parity = float(svg.find(f"{SVG}line[@class='parity']").get("x1"))
    assert float(ahead["x"]) == parity == pytest.approx(float(behind["x"]) + float(behind["width"]), abs=0.2)
    assert float(ahead["width"]) == pytest.approx(3 * float(behind["width"]), abs=0.2)
    assert {"<script>&amp;</script>", "8.00x", "0.50x"} <= {text.text for text in svg.iter(f"{SVG}text")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no results to draw"),
        ("{", "is not a file that"),
        ("[]", "is not a file that"),
        (json.dumps(HEADING), "it has no 'cases'"),
        (json.dumps({**HEADING, "cases": [{"case": "a", "peer": "b", "ratio": "fast"}]}), "'ratio' is 'fast'"),
        (json.dumps({**HEADING, "cases": [{"case": "a", "peer": "b", "ratio": -1}]}), "the ratio of 'a' is -1"),
    ],
)
def test_bad_results_are_refused_and_the_old_chart_stays(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "gpu.json").write_text(content)
    (tmp_path / "chart.svg").write_text("old")
    code, error = command(capsys, "--chart", tmp_path / "chart.svg", "--results", tmp_path)
    assert (code, (tmp_path / "chart.svg").read_text()) == (1, "old")
    assert message in error


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--chart", "README.md"], 1, "must end in .svg"),
        (["--chart", "chart.svg", "--only", "int8"], 2, "--chart times nothing"),
        (["--results", "folder"], 2, "use --json"),
        (["--merge"], 2, "needs --json"),
        (["--merge", "--json", "absent.json"], 1, "cannot read absent.json"),
    ],
)
def test_flags_that_make_no_sense_write_nothing(tmp_path, monkeypatch, capsys, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    code, error = command(capsys, *arguments)
    assert (code, list(tmp_path.iterdir())) == (status, [])
    assert message in error


def test_the_committed_chart_and_tables_are_those_of_the_committed_results(project):
    publish(project)
    for name in GENERATED:
        assert (project / name).read_bytes() == (ROOT / name).read_bytes(), "run `python benchmarks/publish.py`"


def test_a_whole_run_is_published_with_every_case_and_every_loss(project):
    source = random.Random(0)
    results = results_with(CASES["cuda"], [round(source.uniform(0.8, 1.3), 2) for _ in CASES["cuda"]])
    write_results(project / "benchmarks/results/h100.json", results)
    publish(project)
    tables, _, losses = (project / "docs/benchmarks.md").read_text(encoding="utf-8").partition("## Where a peer wins")
    for record in results["cases"]:
        shown = record["case"].removeprefix(f"{record['suite']} ")
        assert record["suite"] or f"| {shown} |" in tables
        assert record["ratio"] >= 1 or f"{shown} ({record['ratio']:.2f}x)" in losses
    row = [record["ratio"] for record in results["cases"] if record["suite"] == "suite int4" and record["k"] == 14336]
    assert f"| Mx4096x14336 | {' | '.join(f'{ratio:.2f}' for ratio in row)} |" in tables.replace("*", "")
    ranges = ElementTree.parse(project / "benchmarks/chart.svg").findall(f"{SVG}line[@class='range']")
    assert sum(float(line.get("x1")) < float(line.get("x2")) for line in ranges) == len(SUITES)
