"""The nested options of a `lookup` step, and the factory for sources that need Kafka or Spark."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol, Self

from pydantic import JsonValue, field_validator, model_validator

from oakflow.common.options import Location, Options
from oakflow.common.variables import Secret
from oakflow.enrichment.datatypes.fields import FieldType
from oakflow.enrichment.decode.formats.options import FormatOptions

if TYPE_CHECKING:
    from oakflow.enrichment.lookups.interfaces import TableSource

_POSTGRESQL_URL_PREFIX = "jdbc:postgresql:"


class AddedColumn(Options, frozen=True):
    column: str
    """The table column to read."""
    type: FieldType | None = None
    """The field's type. By default it is inferred from all of the column's values."""
    default: JsonValue = None
    """The value for an event that matches no row."""


class RangeOptions(Options, frozen=True):
    field: str
    """The event field to search for: a number or an IP address."""
    at_least: str | None = None
    """The column of the inclusive lower bound. Without an upper bound, a range ends where the next one starts."""
    below: str | None = None
    """The column of the exclusive upper bound."""
    at_most: str | None = None
    """The column of the inclusive upper bound."""
    network: str | None = None
    """A column of CIDR blocks, instead of bounds. The longest prefix that contains the address matches."""

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        upper_bound_count = sum(map(bool, [self.below, self.at_most, self.network]))
        if bool(self.at_least) == bool(self.network) or upper_bound_count > 1:
            raise ValueError("Specify either `at_least` with at most one of `below` and `at_most`, or only `network`.")
        return self


class JdbcOptions(Options, frozen=True):
    url: str
    """The JDBC URL, such as jdbc:postgresql://host:5432/shop."""
    table: str | None = None
    """A table or view name, in the database's SQL syntax."""
    query: str | None = None
    """A SELECT statement, instead of `table`."""
    username: str | None = None
    """The database user."""
    password: Secret | None = None
    """The user's password, preferably as ${VARIABLE}."""
    driver_jar: Location | None = None
    """The JDBC driver's jar file. By default, the PostgreSQL driver is downloaded."""

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if not url.startswith("jdbc:"):
            raise ValueError("A JDBC URL must start with jdbc:, as in jdbc:postgresql://host:5432/shop.")
        if re.search(r"(?i)(password|pwd|secret|token)\s*=|//[^/@?;]*:[^/@?;]*@|:\w+/[^@/]+@", url):
            raise ValueError(
                "The JDBC URL contains a secret, and the URL is stored and logged. Move the secret to `password`."
            )
        return url

    @model_validator(mode="after")
    def _validate_table_and_driver(self) -> Self:
        if bool(self.table) == bool(self.query):
            raise ValueError("Specify either `table` or `query`.")
        if not self.driver_jar and not self.url.startswith(_POSTGRESQL_URL_PREFIX):
            raise ValueError("Only PostgreSQL's driver is downloaded. Set `driver_jar` to this database's driver.")
        if "://" in (self.driver_jar or ""):
            raise ValueError("`driver_jar` must be a local file. It is shipped with the job.")
        return self


class TableSourceFactory(Protocol):
    """A factory for sources that need Kafka or Spark. It is pickled with the recipe. Creating a source does no I/O."""

    def create_topic_source(
        self, name: str, format_options: FormatOptions | None, refresh_interval: timedelta
    ) -> TableSource: ...

    def create_hive_source(self, table: str, metastore: str | None, refresh_interval: timedelta) -> TableSource: ...

    def create_jdbc_source(self, options: JdbcOptions, refresh_interval: timedelta) -> TableSource: ...
