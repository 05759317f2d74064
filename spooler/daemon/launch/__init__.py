"""Builds what a launcher is told, and starts and keeps the launcher processes."""
