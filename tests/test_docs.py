"""The manual against the product."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from longcat_ascend.spec.kernel_options import KernelOptions, variable

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "patches/README.md"])


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [
        (path.name, anchor) for path, anchor in targets if not path.exists() or anchor and anchor not in anchors(path)
    ] == []


def test_the_settings_page_lists_every_kernel_option():
    page = (ROOT / "docs/settings.md").read_text()
    assert [field.name for field in fields(KernelOptions) if f"`{variable(field.name)}`" not in page] == []


def test_troubleshooting_quotes_our_real_messages():
    ours = (ROOT / "docs/troubleshooting.md").read_text().split("## ")[1]
    quoted = [text for cell in re.findall(r"^\| (`.+?) \|", ours, re.MULTILINE) for text in re.findall("`(.+?)`", cell)]
    source = "".join(
        path.read_text() for folder in ("longcat_ascend", "patches") for path in (ROOT / folder).rglob("*.py")
    )
    source = re.sub(r'"\s+f?"', "", source.replace("is {fault}", "is truncated"))
    assert len(quoted) > 10
    assert [text for text in quoted if text not in source] == []


def test_both_readmes_give_the_same_commands_and_figures():
    def facts(name):
        text = (ROOT / name).read_text()
        code = [re.sub(r"\s+#.*", "", line) for block in text.split("```")[1::2] for line in block.splitlines()]
        return code, re.findall(r"\]\((docs/.+?)\)", text), re.findall(r"\| ([\d,.]+) ", text)

    assert facts("README.md") == facts("README.zh-CN.md")
