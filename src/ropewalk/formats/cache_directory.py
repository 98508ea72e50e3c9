"""The location of ropewalk's own cache, which holds only files that can be regenerated."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def get_cache_directory() -> Path:
    """Return ROPEWALK_HOME if it is set, otherwise the platform's per-user cache directory for ropewalk."""
    home = os.environ.get("ROPEWALK_HOME")
    return Path(home).expanduser() if home else user_cache_path("ropewalk", appauthor=False)
