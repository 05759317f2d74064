"""From a drop in a user's inbox to a queued job."""
