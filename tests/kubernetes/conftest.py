"""Each file has a namespace of its own, and its tests are steps that run in order."""

import pytest

from tests.kubernetes.namespace import Namespace


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    namespace = Namespace(tmp_path_factory.mktemp("namespace"))
    yield namespace
    namespace.delete()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (namespace := item.funcargs.get("namespace")):
        report.sections.append(("The namespace", namespace.describe()))
    return report
