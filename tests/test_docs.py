"""Runs the manual's examples: Python blocks, TOML sweeps, and indented commands that need no server."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import kbench
from kbench.cli.command_lines import command_line
from kbench.runs.sweep_file import read_sweep

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "traces/README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = {"report": "matplotlib", "query": "chdb"}
SHORTENED = {"embeddings": "--iters 6 --batches 2", "model": "--iters 2", "pipeline": "--num-iters 2 --batch-size 1"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@each_page
def test_examples_run(page, cli, request):
    shutil.copytree(ROOT / "examples", "examples")
    Path("traces").mkdir()
    shutil.copy(ROOT / "traces/example.json.gz", "traces")
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    if "Sorting" in names:
        names["command"].main(["--warmup-ms", "1", "--iters", "6", "--json", "sort.json"], standalone_mode=False)
        assert [result.params["length"] for result in kbench.read_results("sort.json")] == [1_000, 100_000]
    if "test_matmul" in names:
        names["test_matmul"](request.getfixturevalue("kernel_benchmark"))
    for text in blocks(page, "toml"):
        Path("sweep.toml").write_text(text)
        assert read_sweep(Path("sweep.toml"), command_line).points
    for line in re.findall(r"^    kbench ([a-z].*)$", page.read_text(), re.MULTILINE):
        first, *rest = shlex.split(line, comments=True)
        if first == "llm":
            command_line([first, *rest], {})
        elif first == "sweep":  # too long to run
            assert read_sweep(Path(rest[0]), command_line).points
        elif first != "serve" and pytest.importorskip(EXTRAS.get(first, "kbench")):
            cli(first, *rest, *SHORTENED.get(first, "").split())


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], anchor
