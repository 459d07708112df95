import pytest

from tests.support.browser import open_chromium_page
from tests.support.commands import SHAPENAS_COMMAND, start_process
from tests.tracking.helpers import find_free_port, log_study, wait_for_server


@pytest.mark.slow
def test_ui_opens_on_trials_best_first_in_model_training_layout(study):
    names = [study.add_trial("beam", seed, score) for seed, score in enumerate([0.75, 0.875, 0.625])]
    log_study(study.save())
    (study.directory / "mlflow.py").write_text("raise SystemExit('imported from the study directory')")
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"

    with start_process(*SHAPENAS_COMMAND, "ui", study.directory, "--port", str(port)) as server:
        wait_for_server(server, url)
        with open_chromium_page() as (page, _):
            page.goto(url)
            page.get_by_text("0.875").first.wait_for()
            tops = [page.get_by_role("link", name=name, exact=True).bounding_box()["y"] for name in names]
            assert tops[1] < tops[0] < tops[2]
            assert page.get_by_text(f"{names[0]}/root").count() == 0
            assert page.get_by_text("test_class_accuracy").first.bounding_box()["x"] < 1200
            assert page.evaluate("localStorage.getItem('mlflow.assistant.panelOpen_v1')") != "true"

            page.goto(f"{url}/#/experiments/1")
            page.reload()
            page.get_by_role("link", name="Runs", exact=True).first.wait_for()
            assert page.get_by_text("Agent versions").count() == 0
