"""Refusing a tracker whose library is missing, without the seconds that importing it would take."""

import os
from collections.abc import Iterable

from seqmill.utils.extras import require_installed


def check_installed(trackers: Iterable[str]) -> None:
    """Raise unless each tracker's libraries are installed."""
    for tracker in trackers:
        modules = [tracker]
        if tracker == "mlflow" and (os.getenv("MLFLOW_TRACKING_URI") or "sqlite")[:6] == "sqlite":
            modules += ["sqlalchemy", "alembic"]  # MLflow's default store is a database.
        for module in modules:
            require_installed(module, f"log.trackers={tracker}", tracker)
