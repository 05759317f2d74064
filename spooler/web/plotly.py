"""Finds the script in Plotly's installed package. That package's Python is not needed, and is not imported."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

if not (_package := find_spec("plotly")) or not _package.origin:
    raise ModuleNotFoundError(name="plotly")

FOLDER = Path(_package.origin).with_name("package_data")
PREFIX = f"/static/plotly-{version('plotly')}"
"""Where the folder is served. It has the version in it, so a browser can keep the large script for good."""
URL = f"{PREFIX}/plotly.min.js"
