"""The manual must name every flag, setting and public name, and its links and examples must work."""

import ast
import inspect
import re
import shlex
from annotationlib import Format
from pathlib import Path
from urllib.parse import unquote

import pytest

import shapenas
from shapenas.cli.main import build_parser, parse_arguments
from shapenas.config.nested_dicts import flatten_dict
from shapenas.config.plan import load_plan
from shapenas.config.study_config import resolve_config
from tests.support.commands import REPOSITORY_ROOT

REFERENCE_DIRECTORY = REPOSITORY_ROOT / "docs" / "reference"
PAGES = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/**/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND_PARSERS = build_parser()[1].choices

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def read_page(path):
    return path.read_text(encoding="utf-8")


def list_code_blocks(page, *languages):
    return [code for language, code in CODE_BLOCK.findall(read_page(page)) if language in languages]


def list_link_targets(page):
    prose = re.sub(r"`[^`\n]*`", "", CODE_BLOCK.sub("", read_page(page)))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


def test_cli_reference_has_exactly_existing_commands_and_flags():
    reference = read_page(REFERENCE_DIRECTORY / "cli.md")
    flags = {flag for parser in COMMAND_PARSERS.values() for flag in find_flags(parser.format_help())}
    assert find_flags(reference) == flags
    assert set(re.findall(r"^### `(\w+)`", reference, re.MULTILINE)) == set(COMMAND_PARSERS)


def test_settings_reference_has_every_setting():
    reference = read_page(REFERENCE_DIRECTORY / "settings.md")
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", reference, re.MULTILINE))
    documented = re.findall(r"`([\w.]+)`", first_cells)
    settings = flatten_dict(resolve_config({}).model_dump())

    def matches(setting, name):
        return f".{setting}".endswith(f".{name}")

    assert [setting for setting in settings if not any(matches(setting, name) for name in documented)] == []
    assert [name for name in documented if not any(matches(setting, name) for setting in settings)] == []


def test_python_reference_has_every_public_name():
    reference = read_page(REFERENCE_DIRECTORY / "python-api.md")
    assert [name for name in shapenas.__all__ if not re.search(rf"`{name}[`(.]", reference)] == []


def test_python_reference_has_parameters_of_every_function():
    reference = read_page(REFERENCE_DIRECTORY / "python-api.md")
    for name in shapenas.__all__:
        if not isinstance(function := getattr(shapenas, name), type):
            signature = re.search(rf"`{name}\((.*?)\)`", reference)
            assert signature, name
            documented = re.findall(r"(?:^|, )\**([a-z_]+)", signature[1])
            assert documented == list(inspect.signature(function, annotation_format=Format.STRING).parameters)


@for_each_page
def test_links_resolve(page):
    broken_targets = []
    for target in list_link_targets(page):
        relative_path, _, anchor = unquote(target).partition("#")
        path = page.parent / relative_path if relative_path else page
        if not path.exists() or (anchor and anchor not in list_anchors(path)):
            broken_targets.append(target)
    assert broken_targets == []


def test_readme_links_every_page():
    linked = {Path(target.partition("#")[0]) for target in list_link_targets(REPOSITORY_ROOT / "README.md")}
    assert {
        page.relative_to(REPOSITORY_ROOT) for page in PAGES if "docs" in page.parts[-3:]
    } - linked == set()


@for_each_page
def test_example_commands_parse(page):
    for code in list_code_blocks(page, "", "sh", "bash"):
        for line in code.replace("\\\n", " ").splitlines():
            if line.startswith("shapenas ") and "[" not in line:  # A synopsis has brackets.
                assert parse_arguments(shlex.split(re.split(r" [>|] ", line)[0], comments=True)[1:]).handler


@for_each_page
def test_python_examples_use_public_names(page):
    for code in list_code_blocks(page, "python"):
        names = {
            node.attr
            for node in ast.walk(ast.parse(code))
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "shapenas"
        }
        assert names <= set(shapenas.__all__)


def test_settings_reference_examples_load(tmp_path):
    for code in list_code_blocks(REFERENCE_DIRECTORY / "settings.md", "toml"):
        (tmp_path / "study.toml").write_text(code, encoding="utf-8")
        assert load_plan(tmp_path / "study.toml", {}).variants
