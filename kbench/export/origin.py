"""The repository and CI run that v3 records come from."""

import os
from typing import Any

from kbench.git import repository_name

_ID_VARIABLES = {"workflow_id": "GITHUB_RUN_ID", "run_attempt": "GITHUB_RUN_ATTEMPT", "job_id": "JOB_ID"}


def current_origin() -> dict[str, Any]:
    """Unknown fields are left out. An id of zero would override the one that PyTorch's upload action fills in."""
    variables = os.environ
    origin = {
        "repo": variables.get("GITHUB_REPOSITORY") or repository_name(),
        "head_branch": variables.get("GITHUB_HEAD_REF") or variables.get("GITHUB_REF"),
        "head_sha": variables.get("GITHUB_SHA"),
        **{key: int(variables[name]) for key, name in _ID_VARIABLES.items() if variables.get(name, "").isdecimal()},
    }
    return {key: value for key, value in origin.items() if value}
