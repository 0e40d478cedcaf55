"""The minimum supported Druid version, and its check."""

import re

import httpx

from oakflow.druid.client import DruidClient, DruidResponseError, DruidService
from oakflow.errors import OakflowError

# Druid 33 added the Overlord's compaction API. Versions before 31 also lack the task handoff API, and interpret the
# radius of a spatial filter in degrees instead of metres.
MIN_DRUID_VERSION = 33


def require_supported_version(druid: DruidClient, service: DruidService) -> None:
    """Raise if `service` reports a version below `MIN_DRUID_VERSION`.

    The check is skipped if the version is not available: /status needs Druid's STATE READ permission, and a proxy may
    not route it.
    """
    try:
        status = druid.get(service, "/status")
    except DruidResponseError as error:
        if error.status in (httpx.codes.FORBIDDEN, httpx.codes.NOT_FOUND):
            return
        raise
    version = str(status.get("version"))
    major_match = re.match(r"\d+", version)
    if major_match and int(major_match[0]) < MIN_DRUID_VERSION:
        raise OakflowError(
            f"Druid's {service} has version {version}, and Oakflow requires Druid {MIN_DRUID_VERSION} or later. "
            "Upgrade Druid."
        )
