"""STEP (ISO 10303-21) parts and assemblies that are contained in one file."""

import re

from shapenas.geometry.polygons import is_closed_surface
from shapenas.readers.cad.tessellator import DamagedEntitiesError, get_tessellator
from shapenas.readers.parsed import ParsedGeometry

_END_MARKER = b"END-ISO-10303-21;"
_HEADER = (
    b"ISO-10303-21;\nHEADER;\nFILE_DESCRIPTION((''),'2;1');\nFILE_NAME('','',(''),(''),'','','');\n"
    b"FILE_SCHEMA(('AUTOMOTIVE_DESIGN'));\nENDSEC;\nDATA;\n"
)
_STRING_OR_COMMENT = re.compile(rb"'[^']*+'|/\*.*?(?:\*/|\Z)", re.DOTALL)
_DATA_SECTION = re.compile(rb"(?:;|\*/)\s*+DATA\s*+(?:\([^;]{0,999}\)\s*+)?;")
_ENTITY = re.compile(rb"\s*+#(\d+)\s*+=\s*+((?:[^';]++|'[^']*+')*+);")
_REFERENCE = re.compile(rb"'[^']*+'|#(\d+)")
# The entities from which all geometry, and its placement in an assembly, is reached.
_ROOT_TYPE = re.compile(
    rb"SHAPE_DEFINITION_REPRESENTATION|SHAPE_REPRESENTATION_RELATIONSHIP|CONTEXT_DEPENDENT_SHAPE_REPRESENTATION"
    rb"|NEXT_ASSEMBLY_USAGE_OCCURRENCE"
)
_DOCUMENT_TYPES = (b"DOCUMENT_FILE", b"EXTERNAL_IDENTIFICATION_ASSIGNMENT", b"WITH_ASSOCIATED_DOCUMENTS")
_DOCUMENT_TYPE = re.compile(rb"\w*(?:DOCUMENT|EXTERNAL_)")
_STEP_FILENAME = re.compile(rb"\.(?:STEP|STPZ?|P21)'")
_MODEL_FILENAME = re.compile(
    rb"\.(?:JT|CATPART|CATPRODUCT|PRT|ASM|SLDPRT|SLDASM|IPT|IAM|PAR|X_[TB]|IGE?S|STL)[.\d]*'"
)
_DOCUMENT_LIST = re.compile(
    rb"PRODUCT_DEFINITION_WITH_ASSOCIATED_DOCUMENTS(.*),\s*\([#\d,\s]*\)\s*\)", re.DOTALL
)


def read_step(content: bytes) -> ParsedGeometry:
    """Tessellate the STEP file in `content`, in millimeters."""
    content = content.removeprefix(b"\xef\xbb\xbf")
    compacted = content.translate(None, b" \t\r\n\v\f").upper()  # Line breaks may fall within a word.
    is_complete = _END_MARKER in compacted
    # OpenCASCADE would open the files that documents name.
    if is_complete and not any(name in compacted for name in _DOCUMENT_TYPES):
        try:
            return get_tessellator().tessellate(content, "step")
        except DamagedEntitiesError:
            pass  # The damage may be in the header or in styles, which the next step leaves out.
    entities = _parse_entities(content)
    _check_self_contained(entities)
    try:
        mesh = get_tessellator().tessellate(_extract_geometry(entities), "step")
    except ValueError:
        if is_complete:
            raise
    else:
        if is_complete or is_closed_surface(mesh.vertices, mesh.faces):
            return mesh
    raise ValueError("it is truncated or not a STEP file: it has no END-ISO-10303-21")


def _parse_entities(content: bytes) -> dict[int, bytes]:
    """Return the text of each entity in the data section of `content`, by ID."""
    text = content.translate(None, b"\r\n")
    # A sloppy header may have an unbalanced quote, so strings are only followed from the data section on.
    section = _DATA_SECTION.search(text)
    text = text[section.end() :] if section else b""
    text = _STRING_OR_COMMENT.sub(lambda match: match[0] if match[0].startswith(b"'") else b"", text)
    entities, offset = {}, 0
    while match := _ENTITY.match(text, offset):
        entities[int(match[1])], offset = match[2].upper(), match.end()
    if (remainder := text[offset:].lstrip()) and not remainder.upper().startswith(b"END"):
        raise ValueError(
            f"it is truncated or damaged: it has no valid entity at {remainder[:40].decode('latin-1')!r}"
        )
    return entities


def _check_self_contained(entities: dict[int, bytes]) -> None:
    """Raise ValueError if some geometry is in another file. A reference to a drawing is harmless."""
    documents = b"".join(text for text in entities.values() if _DOCUMENT_TYPE.match(text))
    is_assembly = any(text.startswith(b"NEXT_ASSEMBLY_USAGE_OCCURRENCE") for text in entities.values())
    if _STEP_FILENAME.search(documents) or (is_assembly and _MODEL_FILENAME.search(documents)):
        raise ValueError("it is an assembly of other files; export it as one file")


def _extract_geometry(entities: dict[int, bytes]) -> bytes:
    """Return a STEP file of only those `entities` on which the geometry depends."""
    pending = [entity_id for entity_id, text in entities.items() if _ROOT_TYPE.search(text)]
    kept: dict[int, bytes] = {}
    while pending:
        if (entity_id := pending.pop()) in kept:
            continue
        if entity_id not in entities:
            raise ValueError(f"it is damaged: its geometry needs the missing entity #{entity_id}")
        text = entities[entity_id]
        kept[entity_id] = (
            b"PRODUCT_DEFINITION" + match[1] + b")" if (match := _DOCUMENT_LIST.match(text)) else text
        )
        pending += [int(reference) for reference in _REFERENCE.findall(kept[entity_id]) if reference]
    body = b"".join(
        b"#%d=%b;\n" % (entity_id, kept[entity_id]) for entity_id in entities if entity_id in kept
    )
    if any(name in body for name in _DOCUMENT_TYPES):
        raise ValueError("its geometry refers to other files; export it as one file")
    return _HEADER + body + b"ENDSEC;\n" + _END_MARKER + b"\n"
