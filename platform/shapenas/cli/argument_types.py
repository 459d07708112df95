"""Converters from the text of a flag to its value."""

import argparse
import re
import tomllib
from typing import Any

_MAX_SEED_RANGE_LENGTH = 100_000


def parse_names(text: str) -> list[str]:
    """Split `text` at commas and whitespace."""
    return text.replace(",", " ").split()


def parse_integers(text: str) -> list[int]:
    """Parse `text` as a list of integers, such as `8,16`."""
    try:
        return [int(token) for token in parse_names(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of integers, such as 8,16") from None


def parse_seeds(text: str) -> list[int]:
    """Parse `text` as a list of seeds and inclusive ranges, such as `0-2,7`."""
    seeds: list[int] = []
    for token in parse_names(text):
        match = re.fullmatch(r"(\d+)(?:[-–](\d+))?", token)
        seed_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not seed_range or seed_range.stop - seed_range.start > _MAX_SEED_RANGE_LENGTH:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of seeds, such as 0,1,2 or 0-4")
        seeds += seed_range
    return seeds


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `text` as `NAME=VALUE`, where VALUE is a TOML value or an unquoted string."""
    name, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as views.size=96")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value  # The shell removes the quotes of a string.
