"""The samples on every page run: a page's Python in one process, and the `qlayers` commands."""

import re
import shlex

import pytest

from qlayers import cli
from tests.checks import ROOT
from tests.processes import run_script

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def samples(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL))


def stand_in_for_hub_model(folder):
    """A folder of that name is read instead of the Hub."""
    from tests.integrations.tiny_transformers import saved, transformers

    saved(folder / HUB_NAME, vocab_size=384)
    transformers.ByT5Tokenizer().save_pretrained(folder / HUB_NAME)


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "py(?:thon)?")])
def test_samples_run(torch_cpu, paddle_cpu, tmp_path, monkeypatch, page):
    code = samples(page, "py(?:thon)?")
    if HUB_NAME in code:
        stand_in_for_hub_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples.py").write_text(code)
    run_script("samples.py")


@pytest.mark.parametrize("page", ["README.md", "cli.md"])
def test_commands_run(tmp_path, monkeypatch, page):
    stand_in_for_hub_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"^qlayers (.*)", samples(page, "sh").replace("\\\n", ""), re.MULTILINE)
    assert lines
    for command in (shlex.split(line, comments=True) for line in lines):
        if command[0] in ("doctor", "bench"):  # They take minutes at this size, and have their own tests.
            cli._parser().parse_args(command)
        else:
            assert cli.main(command) == 0


def test_the_paths_that_guide_a_contributor_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text() + PAGES["architecture.md"]
    paths = set(re.findall(r"`([\w/]+\.(?:py|cuh?|md)|[\w/]+/)`", text))
    known = [
        f"/{path.relative_to(ROOT)}{'/' * path.is_dir()}"
        for folder in ("qlayers", "shared_kernels", "torch_impl", "paddle_impl", "tests", "docs")
        for path in [ROOT / folder, *(ROOT / folder).rglob("*")]
    ]
    assert len(paths) > 30
    assert not [path for path in paths if not any(one.endswith(f"/{path}") for one in known)]


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
