"""A joblib backend whose batches are jobs on the spool. Importing this package registers it as "spooler".

    import spooler.integrations.joblib

    with joblib.parallel_config(backend="spooler", mem="2G"):
        GridSearchCV(model, grid).fit(X, y)

joblib has no entry points, so a name can be registered only by a call.
"""

from spooler.model.extras import needs

with needs("joblib"):
    from joblib import register_parallel_backend

from spooler.integrations.joblib.backend import SpoolBackend

__all__: list[str] = []

register_parallel_backend("spooler", SpoolBackend)
