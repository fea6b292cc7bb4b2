"""Whether this process is the driver of a submitted Ray job."""

import json
import os


def job_id() -> str | None:
    described = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    found: str | None = described.get("metadata", {}).get("job_submission_id")
    return found
