"""Run each manual page's examples in order in an empty directory, and check its links."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import jitaikit
from jitaikit.reports.references import _REFERENCES

ROOT = Path(__file__).parents[2]
README, MANUAL_PAGES = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, *MANUAL_PAGES, ROOT / "CONTRIBUTING.md"]
# The examples of every released manual must keep running.
RELEASED_PAGES = sorted(ROOT.glob("tests/released/*/manual/*.md"))
PILOT_FILE = "oralytics_pilot_data.csv"


def find_code_blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def is_example(language, code):
    return language == "python" or (
        language == "sh" and re.search("^jitaikit ", code, re.MULTILINE)
    )


def find_examples(page):
    return tuple(
        (language, code)
        for language, code in find_code_blocks(page)
        if is_example(language, code) or code.startswith("# file")
    )


@pytest.mark.parametrize(
    "page",
    # A page whose examples are unchanged since a release runs once.
    {find_examples(page): page for page in RELEASED_PAGES + PAGES if find_examples(page)}.values(),
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_examples_run(page, run_cli, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    blocks = find_code_blocks(page)
    if any(PILOT_FILE in code for language, code in blocks if is_example(language, code)):
        data_directory = request.getfixturevalue("shared_directory") / "data/oralytics-pilot"
        shutil.copy(data_directory / PILOT_FILE, tmp_path)
    namespace = {}
    for language, code in blocks:
        if file_header := re.match(r"# file: (\S+)", code):
            Path(file_header[1]).write_text(code)
        elif language == "python":
            exec(code, namespace)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("jitaikit "):
                    status, output = run_cli(*shlex.split(line, comments=True)[1:])
                    assert status == 0, f"{line}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md", "docs/validation.md"])
def test_cited_python_files_exist(name):
    paths = re.findall(r"`([a-z_/]+/[a-z_]+\.py)`", (ROOT / name).read_text())
    directories = ROOT, ROOT / "src/jitaikit", ROOT / "tests"
    missing = {path for path in paths if not any((base / path).exists() for base in directories)}
    assert paths and missing <= {"a/b.py", "tests/a/test_b.py"}


def test_readme_links_every_page():
    readme = README.read_text()
    assert [page.name for page in MANUAL_PAGES if f"(docs/{page.name})" not in readme] == []


def test_methods_page_lists_every_report_reference():
    methods = (ROOT / "docs/methods.md").read_text()
    assert [text for text in _REFERENCES.values() if f"- {text}\n" not in methods] == []


def test_r_page_runs(tmp_path):
    """Run the page and then `from_r.R` in one R session. RSCRIPT may name the executable."""
    rscript = shutil.which(os.environ.get("RSCRIPT", "Rscript"))
    check = 'stopifnot(packageVersion("reticulate") >= "1.46")'
    if not rscript or subprocess.run([rscript, "-e", check], capture_output=True).returncode:
        pytest.skip("needs R with reticulate 1.46 or later, as Rscript or in RSCRIPT")
    blocks = [code for language, code in find_code_blocks(ROOT / "docs/r.md") if language == "r"]
    assertions = Path(__file__).with_name("from_r.R").read_text()
    (tmp_path / "page.R").write_text("\n".join([*blocks, assertions]))
    command = [rscript, "page.R"]
    if not Path(*sysconfig.get_config_vars("LIBDIR", "LDLIBRARY")).exists():
        r_home = subprocess.check_output([rscript, "-e", "cat(R.home())"], text=True)
        command = [sys.executable, ROOT / "tests/support/embedded_r.py", r_home, "page.R"]
    environment = {**os.environ, "RETICULATE_PYTHON": sys.executable}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "All checks passed" in process.stdout


def test_release_files_name_current_version(run_cli):
    assert run_cli("--version") == (0, f"{jitaikit.__version__}\n")
    assert f"\nversion: {jitaikit.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {jitaikit.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
