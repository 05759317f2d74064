"""Turns a drop in a user's inbox into a queued job."""
