"""The pytest plugin: a failed test shows, in full, each gradient report that its failing line could see.

pytest imports this in every run, so it stands outside `autodiff` and imports nothing that pytest has not.
"""

import sys
from collections.abc import Generator
from typing import Any

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    outcome = yield
    module = sys.modules.get("autodiff.check.report")
    if module and outcome.failed and call.excinfo:
        # The frame of a rewritten `assert check_gradient(...)` still holds the call's result.
        values = call.excinfo.traceback[-1].locals.values()
        reports = {id(value): value for value in values if type(value) is module.Report}
        outcome.sections += [("gradient check", str(report)) for report in reports.values()]
    return outcome
