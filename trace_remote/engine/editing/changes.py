"""Moved to `engine/changes.py`. Delete this file once nothing imports it."""

from trace_remote.engine.changes import Change, Changes, Site, changed, combine, product, projection_path

__all__ = ["Change", "Changes", "Site", "changed", "combine", "product", "projection_path"]
