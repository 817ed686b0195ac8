from types import SimpleNamespace


def fill_home(home):
    return SimpleNamespace(ids=[])
