"""Starts, stops and installs the daemon."""
