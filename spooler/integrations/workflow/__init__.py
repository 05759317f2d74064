"""Loads and runs workflow files, for ``spoolctl workflow``. Only a WOW:-P workflow needs an extra."""
