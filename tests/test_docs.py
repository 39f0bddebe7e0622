"""The manual's links resolve, and its `sh` and `python` blocks run as written. Other modules check their results."""

import json
import re
import shlex
import subprocess

import pytest

from recbole_stgcan.cli.main import main
from tests.support import ROOT, run_python, start_server

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def extract_code_blocks(page, language):
    return [code for name, code in CODE_BLOCK.findall((ROOT / page).read_text("utf-8")) if name == language]


def read_prose(path):
    return CODE_BLOCK.sub("", path.read_text("utf-8"))


def list_anchors(path):
    """Return the anchor that GitHub gives each heading of a page."""
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def run_code_blocks(page, capsys, training_arguments=()):
    """Run the Python blocks and the `stgcan` commands of a page, except `serve`, and return each command's output."""
    outputs = []
    for language, code in CODE_BLOCK.findall((ROOT / page).read_text("utf-8")):
        if language == "python":
            exec(code, {})
        elif language == "sh":
            for argv in map(shlex.split, re.findall(r"^stgcan (?!serve)(.*)", code, re.MULTILINE)):
                capsys.readouterr()
                main([*argv, *(training_arguments if argv[0] in ("train", "compare") else ())])
                outputs.append(capsys.readouterr().out)
    return outputs


def split_tokens(text):
    """Return the words of `text`, with decimal numbers as floats, whose last digit may differ between CPUs."""
    return [float(word) if re.fullmatch(r"-?\d+\.\d+", word) else word for word in text.split()]


@pytest.fixture(autouse=True)
def isolated_cwd(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quickstart_log(isolated_cwd):
    exec(extract_code_blocks("docs/quickstart.md", "python")[0], {})


def test_relative_links_and_anchors_resolve():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page))]
    broken_links = []
    for page, link in links:
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        if not target.is_file() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{page.relative_to(ROOT)}: {link}")
    assert len(links) > len(PAGES)
    assert broken_links == []


def test_pages_named_in_source_files_exist():
    directories = ("recbole_stgcan", "dataset_prep", "properties", "benchmarks")
    paths = [path for name in directories for path in (ROOT / name).rglob("*") if path.suffix in (".py", ".yaml")]
    named_pages = {page for path in paths for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named_pages
    assert [page for page in named_pages if not (ROOT / page).is_file()] == []


@pytest.mark.slow
def test_readme_example_prints_the_documented_output(capsys):
    (actual_output,) = run_code_blocks("README.md", capsys)
    (expected_output,) = extract_code_blocks("README.md", "text")
    assert split_tokens(actual_output) == pytest.approx(split_tokens(expected_output), abs=0.002), actual_output


@pytest.mark.slow
def test_smoke_quickstart(capsys, tmp_path):
    outputs = run_code_blocks("docs/quickstart.md", capsys)
    assert [bool(output) for output in outputs] == [True, True, True, True, True, False, True]
    assert len(json.loads((tmp_path / "next.geojson").read_bytes())["features"]) == 600
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("quickstart_log")
def test_quickstart_curl_commands(tmp_path):
    *_, serve_command, curl_commands = extract_code_blocks("docs/quickstart.md", "sh")
    with start_server(*shlex.split(serve_command)[2:-1], cwd=tmp_path) as (_, client):
        lines = curl_commands.replace("http://127.0.0.1:8000", str(client.base_url)).splitlines()
        responses = [
            json.loads(subprocess.check_output([*shlex.split(line), "--fail", "--noproxy", "*"])) for line in lines
        ]
    assert [len(response) for response in responses] == [3, 10, 2, 2, 10, 1]
    assert responses[3]["added"] == responses[5]["visits_removed"] == 1


@pytest.mark.slow
@pytest.mark.usefixtures("quickstart_log")
@pytest.mark.parametrize(("guide", "command_count"), [("data", 2), ("serving", 5), ("discovery", 2), ("research", 3)])
def test_smoke_guide(guide, command_count, capsys):
    outputs = run_code_blocks(f"docs/guides/{guide}.md", capsys, ["--epochs=1"])
    assert [bool(output) for output in outputs] == [True] * command_count


@pytest.mark.slow
def test_smoke_recbole_guide(tmp_path):
    assert "[[" in run_python("-c", extract_code_blocks("docs/guides/recbole.md", "python")[0], cwd=tmp_path)


@pytest.mark.slow
def test_smoke_custom_model_guide(capsys, tmp_path):
    (tmp_path / "my_models.py").write_text(extract_code_blocks("docs/guides/adding-a-model.md", "python")[0])
    assert [bool(output) for output in run_code_blocks("docs/guides/adding-a-model.md", capsys)] == [True] * 6
