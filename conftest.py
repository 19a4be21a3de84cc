"""Lets `pytest --backend NAME` work in a bare checkout, where no entry point loads the plugin."""

pytest_plugins = ["attncheck.plugin", "pytester"]


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", dest="attn_backend", help="the same as --attn-backend")
