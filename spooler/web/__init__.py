"""The page that ``spoolctl web`` serves. It runs as the caller, on top of the client, and has no rights of its own.

The server renders whole views as HTML. ``static/page.js`` fetches them again at intervals, and changes what differs.
"""
