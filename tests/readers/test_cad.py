import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shapenas import ShapeError
from shapenas.readers.cad.tessellator import Tessellator, get_tessellator
from tests.readers.writers import make_iges_box
from tests.support.solids import U_AREA, make_step_text

STEP = make_step_text()
STEP_END = "ENDSEC;END-ISO-10303-21;"


def add_entities(text):
    return STEP.replace(STEP_END, f"{text}\n{STEP_END}")


def add_document(name):
    return add_entities(f"#900=DOCUMENT_TYPE('');\n#901=DOCUMENT_FILE('{name}','',$,#900,'',$);")


@pytest.fixture
def tessellator():
    yield (tessellator := Tessellator())
    tessellator.close()


INTACT_STEP_FILES = {
    "plain": STEP,
    "sloppy_description": STEP.replace("FILE_DESCRIPTION(('')", "FILE_DESCRIPTION('plate'"),
    "unescaped_quote": STEP.replace("FILE_NAME(''", "FILE_NAME('Bob's part'"),
    "dangling_style": add_entities("#900=STYLED_ITEM('a;b',(#950),#1); /* it's gone */"),
    "drawing": add_document("plate.pdf"),
    "native_source": add_document("plate.CATPart"),
    "associated_documents": re.sub(
        r"=PRODUCT_DEFINITION(\(.*)\);",
        r"=PRODUCT_DEFINITION_WITH_ASSOCIATED_DOCUMENTS\1,(#901));",
        add_document("a.pdf"),
    ),
    "trailing_bytes": STEP + "\0\0junk",
    "no_end_marker": STEP.removesuffix(STEP_END),
}


@pytest.mark.parametrize("name", INTACT_STEP_FILES)
def test_step_reads_intact_geometry(load_content, name):
    shape = load_content("part.step", INTACT_STEP_FILES[name])
    assert shape.has_units
    assert (*shape.dimensions, shape.area) == pytest.approx((3, 3, 2, U_AREA))


@pytest.mark.parametrize(
    ("content", "expected_millimeters"),
    [
        (make_iges_box(), 1),
        (make_iges_box(unit="1,2HIN"), 25.4),
        (make_iges_box().replace("\n", ""), 1),
        (make_iges_box()[:-81], 1),
        (make_iges_box().replace("\n", "\r\n") + "\x1a", 1),
    ],
    ids=["plain", "inches", "no_line_breaks", "no_end_marker", "dos"],
)
def test_iges_reads_box_in_millimeters(load_content, content, expected_millimeters):
    dimensions = load_content("box.igs", content).dimensions
    assert dimensions == pytest.approx(expected_millimeters * np.array([1, 2, 3]))


INVALID_FILES = {
    "external.step": (add_document("bolt.STP"), "assembly of other files"),
    "missing_point.step": (STEP.replace("\n#3=", "\n#999="), "missing entity #3"),
    "truncated.step": (STEP[: len(STEP) // 2], "truncated"),
    "open_without_end.step": (
        re.sub(r"(CLOSED_SHELL\('',\()#\d+,", r"\1", STEP).removesuffix(STEP_END),
        "truncated",
    ),
    "truncated.igs": (make_iges_box()[: -3 * 81], "truncated"),
    "open_without_end.igs": (make_iges_box(face_count=5)[:-81], "not closed"),
    "external.igs": (make_iges_box().replace("     128", "     416", 2), "assembly of other files"),
    "page.igs": ("<html>404</html>", "not an IGES file"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_load_shape_reports_cause_for_invalid_cad_file(load_content, name):
    content, expected_cause = INVALID_FILES[name]
    with pytest.raises(ShapeError) as caught:
        load_content(name, content)
    assert expected_cause in caught.value.cause


def test_tessellator_reuses_process_without_carrying_state(load_content):
    first = load_content("part.step", STEP)
    process = get_tessellator().process
    load_content("box.igs", make_iges_box(unit="1,2HIN"))
    second = load_content("part.step", STEP)
    assert get_tessellator().process is process
    assert (first.scale, first.vertices.tolist()) == (second.scale, second.vertices.tolist())


def test_tessellator_serves_threads_in_turn(tessellator):
    requests = [(STEP.encode(), "step"), (make_iges_box().encode(), "iges")] * 4
    with ThreadPoolExecutor(4) as pool:
        meshes = list(pool.map(lambda request: tessellator.tessellate(*request), requests))
    assert [len(mesh.faces) for mesh in meshes] == [28, 12] * 4


def test_tessellator_recovers_after_timeout(tessellator):
    tessellator.timeout_seconds = 1e-3
    points = "".join(f"#{index}=CARTESIAN_POINT('',(0.,0.,0.));\n" for index in range(1000, 300_000))
    with pytest.raises(ValueError, match=r"over the limit of 0\.001 seconds"):
        tessellator.tessellate(add_entities(points).encode(), "step")
    tessellator.timeout_seconds = 300
    assert len(tessellator.tessellate(STEP.encode(), "step").faces) == 28


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_tessellator_recovers_after_crash(tessellator):
    tessellator.tessellate(STEP.encode(), "step")
    # A stopped process cannot answer before it is killed.
    tessellator.process.send_signal(signal.SIGSTOP)
    process = tessellator.process
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(tessellator.tessellate, STEP.encode(), "step")
        while tessellator.file_count < 2:
            time.sleep(0.01)
        process.kill()
        with pytest.raises(ValueError, match="OpenCASCADE stopped"):
            future.result()
    assert len(tessellator.tessellate(STEP.encode(), "step").faces) == 28
