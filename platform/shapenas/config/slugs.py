"""Variant names in a form that is safe in file names and MLflow metric keys."""

import hashlib
import re

_MAX_SLUG_LENGTH = 80


def slugify(name: str) -> str:
    """Return `name` with only safe characters. A long or non-ASCII name gets a hash, to stay unique."""
    slug = re.sub(r"[^A-Za-z0-9.-]+", "_", name).strip("_.")
    if name.isascii() and len(slug) <= _MAX_SLUG_LENGTH:
        return slug
    return f"{slug[:_MAX_SLUG_LENGTH]}_{compute_short_hash(name)}"


def make_variant_key(method: str, variant: str) -> str:
    """Return the key under which a study stores the settings of `variant` for `method`."""
    return f"{method}.{slugify(variant)}"


def compute_short_hash(text: str) -> str:
    """Return the first 8 hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode()).hexdigest()[:8]
