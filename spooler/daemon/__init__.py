"""The daemon. It never unpickles, imports or runs what users wrote."""
