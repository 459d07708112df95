"""The parameters, tags and descriptions by which users find and compare MLflow runs."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from shapenas.report.agreement import CellArchitecture
from shapenas.report.formats import format_percent
from shapenas.study.trial_results import TrialResult
from shapenas_spaces import Architecture

GENOTYPE_PARAMETER = "genotype"


class ArchitectureDescription(NamedTuple):
    """An architecture as MLflow parameters and tags."""

    parameters: dict[str, str]
    tags: dict[str, str]


def describe_architecture(architecture: Architecture) -> ArchitectureDescription:
    """Return `architecture` as one genotype line, a parameter for each part, and a tag for each operation."""
    diagrams = architecture.make_diagrams()
    if isinstance(architecture, CellArchitecture):
        parts = {
            kind: ", ".join("+".join(f"{name}({source})" for name, source in edges) for edges in cell)
            for kind, cell in architecture.cells.items()
            if kind in architecture.cell_layout
        }
        genotype = " | ".join(f"{kind}: {cell}" for kind, cell in parts.items())
    else:
        stages = [" ".join(node.split()) for diagram in diagrams for node in diagram.nodes]
        parts = {f"stage_{index:02}": stage for index, stage in enumerate(stages)}
        genotype = " → ".join(stages)
    fields = json.loads(architecture.to_json())
    scalars = {name: str(value) for name, value in fields.items() if not isinstance(value, list | dict)}
    del scalars["format"]
    operation_counts = Counter(label for diagram in diagrams for *_, label in diagram.edges if label)
    return ArchitectureDescription(
        {GENOTYPE_PARAMETER: genotype}
        | {f"architecture.{name}": text for name, text in (scalars | parts).items()},
        {f"operation.{name}": str(count) for name, count in operation_counts.items()},
    )


def describe_trial(result: TrialResult, study_directory: Path) -> str:
    """Return Markdown with the scores of `result` and the command that exports it from `study_directory`."""
    if result.status != "complete":
        return describe_error(result.error or "")
    metrics = result.metrics
    command = ["shapenas", "export", str(study_directory.absolute()), "--trial", result.name, "--to", "MODEL"]
    return (
        f"Validation accuracy **{format_percent(metrics['val_accuracy'])}%**, "
        f"test accuracy {format_percent(metrics['test_accuracy'])}% "
        f"({format_percent(metrics['test_class_accuracy'])}% per class), "
        f"{metrics['parameters']:,.0f} parameters. To export it:\n\n{_indent(shlex.join(command))}"
    )


def describe_error(error: str) -> str:
    """Return Markdown that gives `error` as the reason why a trial did not complete."""
    return f"This trial did not complete:\n\n{_indent(error)}"


def sanitize_key(name: str) -> str:
    """Replace the characters of `name` that MLflow refuses in a key, such as the @ in a plugin's `top@5`."""
    return re.sub(r"[^\w\-./ ]", "_", name)


def _indent(text: str) -> str:
    """Make `text` a Markdown code block, in which it is never interpreted."""
    return "\n".join(f"    {line}" for line in text.splitlines())
