"""The page's views, and the parts of them that are fetched apart. Each takes a ``Visit`` and returns a response."""
