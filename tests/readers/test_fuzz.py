import os
import random
import re
import subprocess
import sys

import pytest

from shapenas.readers.cad.step import _extract_geometry, _parse_entities
from tests.readers.fuzz import mutate_content, run_fuzzer
from tests.support.solids import make_step_text


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_parsers_read_or_reject_mutated_files():
    outcomes = run_fuzzer(1500)
    assert outcomes["read"] > 40 and outcomes["refused"] > 400


@pytest.mark.slow
def test_kernels_stay_in_bounds_on_mutated_files(tmp_path):
    environment = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-m", "tests.readers.fuzz", "5000"], env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()


def test_step_extraction_keeps_only_resolved_references_in_mutated_files():
    content, extracted_count = make_step_text().encode(), 0
    for seed in range(300):
        try:
            extracted = _extract_geometry(_parse_entities(mutate_content(content, random.Random(seed))))
        except ValueError:
            continue
        extracted_count += 1
        unquoted = re.sub(rb"'[^']*'", b"", extracted)
        references, definitions = (
            set(map(int, re.findall(pattern, unquoted))) for pattern in (rb"#(\d+)", rb"#(\d+)=")
        )
        assert references == definitions, seed
    assert 30 < extracted_count < 270
