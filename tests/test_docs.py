"""The manual: its examples run and print what they show, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import tf_keras

from tests.support import ROOT


def blocks_of(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def comparable(text):
    """Rounding errors differ between processors, and with them the layer that has the largest."""
    text = re.sub(r"\d\.\de-\d+", "ERROR", re.sub(r"worst ok: .*", "", text))
    return text.split()


@pytest.mark.parametrize("page", ["writing-a-mapping.md", "tutorial.md"])
def test_page(cli, page):
    tf_keras.backend.clear_session()
    blocks = blocks_of(ROOT / "docs" / page)
    variables, commands = {}, 0
    for language, text in blocks:
        if file := re.match(r"# (\S+\.(py|yaml))\n", text):
            Path(file[1]).write_text(text)
        if language == "python":
            exec(text, variables)
        if language == "text":
            assert Path("net.yaml").read_text() == text
        for example in text.split("$ tf2torch ")[1:] if language == "console" else []:
            command, _, shown = example.partition("\n")
            result = cli(*shlex.split(command))
            assert comparable(result.out + result.err) == comparable(shown)
            commands += 1
    assert commands >= 3


def test_the_readme_shows_real_output(cli):
    """It leaves lines out with `…`, and works on the tutorial's files."""
    (_, build), (_, net), *_ = blocks_of(ROOT / "docs/tutorial.md")
    exec(build, {})
    Path("net.py").write_text(net)
    for language, text in blocks_of(ROOT / "README.md"):
        if language == "python":
            assert text in Path("net/model.py").read_text()
        if language == "console":
            command, _, shown = text.removeprefix("$ tf2torch ").partition("\n")
            printed = " ".join(comparable("".join(cli(*shlex.split(command))[1:])))
            assert all(" ".join(comparable(part)) in printed for part in shown.split("…"))


def test_every_link_leads_somewhere_and_every_page_is_listed():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    pages, broken = sorted((ROOT / "docs").glob("*.md")), []
    for page in (ROOT / "README.md", *pages):
        for link in re.findall(r"\]\((?!http)([^) ]+)\)", page.read_text(encoding="utf-8")):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in pages if f"(docs/{page.name})" not in readme]
