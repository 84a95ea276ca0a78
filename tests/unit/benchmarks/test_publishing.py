"""The README and the performance page show exactly what results.json holds."""

import json
import shutil
import subprocess

import provenance
import pytest
import render
import results
import serving_labels as labels
from results import RESULTS_FILE, ROOT
from tables import publish, spread, table

PAGES = [render.PERFORMANCE_PAGE, render.README]
PUBLISHED_FILES = [*PAGES, RESULTS_FILE]


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", "-C", root, *identity, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def contents(root):
    return {path: (root / path).read_text() for path in PUBLISHED_FILES}


@pytest.fixture
def checkout(tmp_path):
    """A repository with one source file, and copies of the pages and the results."""
    (tmp_path / "docs/images").mkdir(parents=True)
    (tmp_path / "benchmarks").mkdir()
    for path in PUBLISHED_FILES:
        shutil.copy(ROOT / path, tmp_path / path)
    (tmp_path / "source.py").write_text("")
    git(tmp_path, "init")
    git(tmp_path, "add", ".")
    git(tmp_path, "commit", "-m", "Start")
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_page_is_what_the_results_render(page):
    expected = render.rendered(ROOT / page, results.load(ROOT))
    assert (ROOT / page).read_text() == expected, "run `python benchmarks/render.py`"


def test_every_result_has_exactly_one_block_and_the_readme_has_the_headline():
    assert sorted(render.block_names(ROOT / render.PERFORMANCE_PAGE)) == sorted(results.load(ROOT))
    assert render.block_names(ROOT / render.README) == ["headline"]


def test_saving_the_results_unchanged_leaves_the_file_unchanged(checkout):
    results.save(checkout, results.load(checkout))
    assert contents(checkout) == contents(ROOT)


def test_results_of_another_format_version_are_refused(checkout):
    (checkout / RESULTS_FILE).write_text(json.dumps({"version": 2, "results": {}}))
    with pytest.raises(ValueError, match="has version 2, and 1 is expected"):
        results.load(checkout)


def test_publishing_stores_one_result_with_its_cpu_commit_and_command(checkout, monkeypatch):
    monkeypatch.setattr("sys.argv", ["/anywhere/fleet.py", "--runs", "3"])
    others = results.load(checkout)
    publish("fleet", table(["Case", "ms"], [["routing", spread([3, 5, 4])]]), root=checkout)

    stored = results.load(checkout)
    result = stored.pop("fleet")
    del others["fleet"]
    assert stored == others
    assert result.tables[0].figure("routing", "ms").samples == (3, 5, 4)
    assert result.commit == git(checkout, "rev-parse", "--short", "HEAD")
    page = (checkout / render.PERFORMANCE_PAGE).read_text()
    assert f"| routing | 4.0 (3.0 to 5.0) |\n\n{provenance.this_cpu()}, " in page
    assert f"commit {result.commit}: `python benchmarks/fleet.py --runs 3`." in page


def test_publishing_the_serving_table_updates_the_readme_and_the_plot(checkout):
    names = [labels.pdmesh("default"), labels.llama("F16"), labels.llama("BF16")]
    rows = [[name, spread([776, 777, 778]), spread([8888])] for name in names]
    serving = table([render.HEADLINE_MODEL, labels.CHAT, labels.MAX_ITL], rows)
    leads = table(["", labels.BEST_PEER, labels.RATIO], [["chat", names[2], spread([1])]])
    publish(f"serving {render.HEADLINE_MODEL}", serving, leads, root=checkout)
    readme = (checkout / render.README).read_text()
    assert "| pdmesh, default | 777 | 8,888 |\n| llama-server BF16 | 777 | 8,888 |" in readme
    assert (checkout / "docs/images/smollm2-135m-instruct.png").exists()


def test_the_readme_names_each_case_that_pdmesh_loses_on_one_core(checkout):
    rows = [["slow case", "A peer", spread([0.5])], ["fast case", "A peer", spread([1.5])]]
    one_core = table(["", labels.BEST_PEER, labels.RATIO], rows)
    publish(f"one-core {render.HEADLINE_MODEL}", one_core, root=checkout)
    readme = (checkout / render.README).read_text()
    assert "slow case: 0.50 of the rate of A peer." in readme
    assert "fast case" not in readme


def test_a_table_with_no_block_is_printed_and_not_stored(checkout, capsys):
    publish("serving another-model", table(["Case", "ms"], [["x", "1"]]), root=checkout)
    assert "| x | 1 |" in capsys.readouterr().out
    assert contents(checkout) == contents(ROOT)


def test_commit_is_marked_dirty_by_changed_code_and_not_by_published_figures(checkout):
    head = git(checkout, "rev-parse", "--short", "HEAD")
    for path in PUBLISHED_FILES:
        (checkout / path).write_text("changed")
    assert provenance.commit_of(checkout) == head
    (checkout / "source.py").write_text("changed")
    assert provenance.commit_of(checkout) == f"{head}-dirty"


def test_cpu_is_described_with_its_model_and_widest_instruction_set():
    cpuinfo = "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\nflags\t\t: avx2 avx512f\n"
    assert provenance.describe_cpu(cpuinfo) == "AMD EPYC (family 25, model 17, AVX-512)"
