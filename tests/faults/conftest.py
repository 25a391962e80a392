import multiprocessing

import pytest


@pytest.fixture
def processes():
    """Real processes that start at once, as their server has imported torch."""
    context = multiprocessing.get_context("forkserver")
    homes = ("recording.from_files", "recording.recorder", "editing.apply", "report.page")
    context.set_forkserver_preload([f"specdyn.{home}" for home in homes])
    yield context
    for child in context.active_children():
        child.kill()
        child.join()
