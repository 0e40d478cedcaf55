"""A database, datasets, charts and dashboards as the ZIP file that Superset imports. It contains no secrets."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote, urlsplit

import yaml

from oakflow.druid.options import DruidOptions
from oakflow.druid.sql import EXACT_QUERY_CONTEXT
from oakflow.druid.supervisor_spec import Json
from oakflow.superset.assets import build_asset, derive_asset_id
from oakflow.superset.dashboard import SupersetDashboard

_DATABASE_FILE = "databases/druid.yaml"
_PASSWORD_MASK = "X" * 10  # Superset recognizes exactly this string as a masked password.


@dataclass(frozen=True)
class SupersetBundle:
    pipeline_name: str
    druid: DruidOptions
    """The connection options that Superset uses to reach Druid."""
    dashboards: Sequence[SupersetDashboard]

    @property
    def druid_url(self) -> str:
        return str(self.druid.broker_url or self.druid.url)

    @property
    def passwords(self) -> dict[str, str]:
        """The database passwords, keyed by the database's path in the ZIP file. An import sends them separately."""
        return {_DATABASE_FILE: self.druid.password.get_secret_value()} if self.druid.password is not None else {}

    def to_zip(self, kind: Literal["assets", "Dashboard"]) -> bytes:
        """Return the ZIP file.

        `kind` is the import format. Superset's UI and CLI accept only "Dashboard". Its REST API also accepts "assets",
        the only format whose import updates existing charts and datasets.
        """
        database = self._build_database_asset()
        files = {"metadata.yaml": {"version": "1.0.0", "type": kind}, _DATABASE_FILE: database}
        for dashboard in self.dashboards:
            files[f"datasets/druid/{dashboard.slug}.yaml"] = dashboard.dataset.to_asset(database["uuid"])
            files |= {f"charts/{chart.id}.yaml": chart.to_asset() for chart in dashboard.charts}
            files[f"dashboards/{dashboard.slug}.yaml"] = dashboard.to_asset()
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, document in files.items():
                # An explicit ZipInfo has a fixed timestamp, which makes the output reproducible.
                entry = zipfile.ZipInfo(f"{self.pipeline_name}/{name}")
                archive.writestr(entry, yaml.safe_dump(document, sort_keys=False), zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    def _build_database_asset(self) -> Json:
        return build_asset(
            derive_asset_id("database", self.pipeline_name),
            database_name=f"Druid for {self.pipeline_name}",
            sqlalchemy_uri=self._build_sqlalchemy_uri(),
            expose_in_sqllab=False,
            allow_dml=False,
            allow_csv_upload=False,
            extra={"engine_params": {"connect_args": {"context": dict(EXACT_QUERY_CONTEXT)}}},
            is_managed_externally=False,  # Editable, because a private CA certificate can only be added in the UI.
        )

    def _build_sqlalchemy_uri(self) -> str:
        url = urlsplit(self.druid_url)
        scheme, default_port = ("druid+https", 443) if url.scheme == "https" else ("druid", 80)
        userinfo = "" if self.druid.username is None else f"{quote(self.druid.username, safe='')}:{_PASSWORD_MASK}@"
        # Always include the port, because pydruid would default to 8082.
        address = url.netloc if url.port else f"{url.netloc}:{default_port}"
        return f"{scheme}://{userinfo}{address}{url.path}/druid/v2/sql"
