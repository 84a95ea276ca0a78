"""What a reader of report.html and of `pdmesh compare` sees."""

import html
import json
import re

import pytest

from pdmesh.bench import describe, plots, report, results
from pdmesh.cli.jobs import compare
from pdmesh.errors import StartupError
from tests.support.results import plots_in, result, texts


def unfolded(page):
    """Returns the page's text, without the settings that a reader has to unfold."""
    return html.unescape(re.sub(r"(?s)<details>.*?</details>|<[^>]*>", "", page))


def panels(plot):
    return [each for each in plot.iterfind(".//{*}g") if each.get("id", "").startswith("axes_")]


def test_rates_are_plotted_against_the_rate_with_no_limit_last():
    loads = [{"rate": 1}, {"rate": 4}, {"concurrency": 8}]
    points = [{"per_s": per_s} | load for per_s, load in enumerate(loads, 1)]
    (plot,) = plots_in(report.render([result("a", *points, benchmark={"rate": "1x4xinf"})]))
    throughput = panels(plot)[0]
    assert texts(throughput, "xtick") == ["no limit,", "8 at a time", "4", "1"]
    assert "rate, requests/s" in texts(throughput)
    assert texts(plot, "legend") == ["a"]


def test_a_prefill_benchmark_plots_tokens_in_and_ttft_at_whole_numbers():
    points = [{"per_s": 0.01 * limit, "concurrency": limit, "prefill": 0.5} for limit in (1, 2)]
    benchmark = {"phase": "prefill", "concurrency": "1x2"}
    page = report.render([result("a", *points, benchmark=benchmark)])
    (plot,) = plots_in(page)
    titles = [texts(panel)[-1] for panel in panels(plot)]
    assert titles == ["tokens in, /s", "goodput, /s", "TTFT p50, ms", "TTFT p99, ms", "prefill use"]
    assert texts(panels(plot)[0], "xtick") == ["2", "1"]
    assert all(tick.isdigit() for tick in texts(panels(plot)[0], "ytick"))
    assert "ITL" not in unfolded(page)


def test_a_comparison_shows_its_ranking_the_lengths_and_which_runs_are_simulated():
    load = {"concurrency": 8, "decode": 0.91}
    name = "_a $x$ <b> \x07 五"
    runs = [
        result(name, load | {"per_s": 1}),
        result("predicted", load | {"per_s": 2}, simulated=True),
        result("long", load | {"per_s": 3}, benchmark={"input_len": 4000, "length_ratio": 0.5}),
    ]
    page = report.render(runs)
    for expected in (
        "The best is predicted (simulated)",
        "different workloads",
        "Workload: 2,000 to 4,000 tokens in and 32 to 64 out",
        "marked as simulated",
        "91%",
        f"2. {name}",
    ):
        assert expected in unfolded(page)
    bars, curves = plots_in(page)
    assert texts(bars, "ytick") == ["predicted (simulated)", "_a $x$ <b>   五"]
    assert texts(curves, "legend") == [
        "_a $x$ <b>   五: 256 tokens in and 64 out",
        "predicted (simulated): 256 tokens in and 64 out",
        "long: 2,000 to 4,000 tokens in and 32 to 64 out",
    ]


def test_a_run_without_prefill_workers_leaves_the_plots_their_width():
    load = {"per_s": 1, "concurrency": 1, "decode": 0.5}
    runs = [result("aggregated", load), result("pair", load | {"prefill": 0.5})]
    (plot,) = plots.against_load(runs)
    (svg,) = plots_in(plot.url)
    frame = panels(svg)[0].find(".//{*}path").get("d")
    assert float(frame.split()[1]) < 60  # This is the first panel's left edge, in points.


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('"goodput_per_s": 1.0', '"goodput_per_s": "1.0"', "benchmark.points.0.goodput_per_s"),
        ('"input_len"', '"isl"', "benchmark.settings.input_len: field required"),
        ('"name": "a"', '"name": "a", "simulated": "false"', "simulated: input should be"),
    ],
)
def test_a_result_that_was_edited_wrongly_is_refused_with_its_field(tmp_path, right, wrong, said):
    (tmp_path / results.FILE).write_text(
        json.dumps(result("a", {"per_s": 1})).replace(right, wrong)
    )
    with pytest.raises(StartupError, match=said):
        results.read(tmp_path)


def test_lengths_that_another_program_wrote_with_a_point_are_the_same_workload():
    ours = result("a", {"per_s": 1})["benchmark"]
    theirs = json.loads(json.dumps(ours), parse_int=float)
    assert describe.workload(theirs) == describe.workload(ours)


def test_a_crashs_log_keeps_its_lines():
    error = "decode-0 exited with code 1:\n  Traceback:\n    File <stdin>"
    crashed = {"version": 1, "name": "a", "status": "failed", "error": error}
    assert f'<pre class="failed">{html.escape(error)}</pre>' in report.render([crashed])
    assert describe.run(crashed).splitlines()[1:] == [f"  {line}" for line in error.splitlines()]


@pytest.mark.parametrize("simulated", [False, True])
def test_a_result_says_whether_it_was_simulated(tmp_path, capfd, simulated):
    with results.recording(tmp_path, "a", simulated):
        pass
    assert results.read(tmp_path)["simulated"] is simulated
    assert ("(simulated)" in capfd.readouterr().out) == simulated
    assert ("not measured" in (tmp_path / "report.html").read_text()) == simulated


def test_compare_ranks_the_variants_in_a_folder_and_prints_their_lengths(tmp_path, capfd):
    for number in (1, 2):
        run = result(f"count={number}", {"per_s": number}, split=(number - 1, 1))
        folder = results.variant_folder(tmp_path, number, run["name"])
        folder.mkdir()
        (folder / results.FILE).write_text(json.dumps(run))
    compare([tmp_path])
    printed = capfd.readouterr().out
    assert printed.startswith("count=1: passed\n  m, on 1 aggregated\n  256 tokens in and 64 out;")
    assert "The best is count=2" in printed
