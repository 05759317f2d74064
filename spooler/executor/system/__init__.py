"""Operating system helpers, which the daemon and the client use too."""
