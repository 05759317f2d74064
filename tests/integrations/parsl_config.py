"""For Parsl's own suite: make test-parsl."""

import os

from parsl.config import Config

from spooler.integrations.parsl import SpoolExecutor


def fresh_config():
    return Config(executors=[SpoolExecutor(os.environ["SPOOL_DIR"])], usage_tracking=0)
