"""Runs the work of other libraries on the spool: Parsl, Dask and WOW:-P. Each needs its own extra to be installed."""
