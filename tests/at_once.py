"""A pytest plugin that prints each failure when it happens, for runs that take hours."""


def pytest_runtest_logreport(report):
    if report.failed:
        print(f"\n{report.nodeid} failed in its {report.when}:\n{report.longreprtext}", flush=True)
