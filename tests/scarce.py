"""A pytest plugin for `make gpu`, whose machine may have few packages."""

import re

import pytest


def pytest_addoption(parser):
    parser.addoption("--skip-missing", action="store_true", help="skip what needs a package that is not here")


def _skip_if_missing(report, node):
    missing = report.failed and re.search(r"No module named '(?!jax)(\w+)", str(report.longrepr))
    if missing and node.config.getoption("--skip-missing"):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_missing((yield), item)
