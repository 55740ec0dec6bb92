"""The append-only event log in SQLite or PostgreSQL, which is a trial's only durable state."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from jitaikit.errors import InputError
from jitaikit.service.clock import get_utc_now
from jitaikit.service.schemas import DatabaseUnavailableError
from jitaikit.utils.extras import require_extras
from jitaikit.utils.input_tracking import register_input_file

with require_extras():
    import sqlalchemy as sql
    from filelock import FileLock, Timeout
    from sqlalchemy.exc import ArgumentError, SQLAlchemyError

SCHEMA_VERSION = 1
_ADVISORY_LOCK_KEY = 0x6A69746169
_LOCK_TIMEOUT_SECONDS = 2
_EVENTS_PER_CHUNK = 50_000

_METADATA = sql.MetaData()
_SCHEMA = sql.Table(
    "jitaikit_schema", _METADATA, sql.Column("version", sql.Integer, nullable=False)
)
EVENTS = sql.Table(
    "jitaikit_events",
    _METADATA,
    # The writer assigns the primary key, so two concurrent writers cannot both succeed.
    sql.Column(
        "number",
        sql.BigInteger().with_variant(sql.Integer, "sqlite"),
        primary_key=True,
        autoincrement=False,
    ),
    sql.Column("received", sql.Text, nullable=False),
    sql.Column("kind", sql.Text, nullable=False),
    sql.Column("participant", sql.Text),
    sql.Column("date", sql.Text),
    sql.Column("slot", sql.Integer),
    sql.Column("body", sql.Text, nullable=False),
    # The `TrialState` rows that the event changed, so that a restart need not parse its body.
    sql.Column("rows", sql.LargeBinary),
)
_IS_DECISION = EVENTS.c.kind == sql.literal_column("'decision'")
sql.Index(
    "jitaikit_one_decision",
    *EVENTS.c["participant", "date", "slot"],
    unique=True,
    sqlite_where=_IS_DECISION,
    postgresql_where=_IS_DECISION,
)
_INSERT_EVENT = EVENTS.insert()


class Event(NamedTuple):
    """A record of the event log. The field names are columns of `EVENTS`."""

    kind: str
    body: dict[str, Any]
    participant: str | None = None
    date: str | None = None
    slot: int | None = None
    received: str = ""


def _parse_database_url(db: str | Path) -> sql.URL:
    if "://" not in str(db):
        return sql.URL.create("sqlite", database=str(Path(db).expanduser()))
    with suppress(ArgumentError, ValueError):
        url = sql.make_url(str(db))
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
            return url
    # The message omits the URL, which may contain a password.
    raise InputError("`db` must be a SQLite file, or a URL such as postgresql://user@host/name.")


class EventLog:
    """A connection to a trial's event table. It is not thread-safe.

    A database has at most one writer, which holds an exclusive lock, and any number of readers.
    """

    def __init__(self, db: str | Path, is_writer: bool) -> None:
        url, self.is_writer, self.exit_stack = _parse_database_url(db), is_writer, ExitStack()
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = url.database if self.is_sqlite else f"The database {url.database}"
        self.engine = sql.create_engine(
            url,
            isolation_level="AUTOCOMMIT",
            poolclass=sql.NullPool,
            hide_parameters=True,
            connect_args=(
                {"timeout": 2, "check_same_thread": False}
                if self.is_sqlite
                else {"connect_timeout": 5, "tcp_user_timeout": 10_000}
            ),
        )
        self.connection: sql.Connection | None = None
        try:
            if self.is_sqlite:
                self._acquire_file(Path(url.database or ""))
            with self._use_connection() as connection:
                self._ensure_schema(connection)
        except BaseException:
            self.close()
            raise

    def _acquire_file(self, path: Path) -> None:
        """Create and lock the file for a writer, or check that it exists for a reader."""
        if not self.is_writer:
            if not path.is_file():
                raise InputError(f"There is no file {path}.")
            register_input_file(path)
            return
        try:
            path.touch(0o600)
            lock = FileLock(f"{path.resolve()}.lock", _LOCK_TIMEOUT_SECONDS, thread_local=False)
            self.exit_stack.enter_context(lock)
        except Timeout:
            raise self._make_lock_error() from None
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from None

    def _make_lock_error(self) -> DatabaseUnavailableError:
        return DatabaseUnavailableError(
            f"{self.name} is in use by another server. Stop that one first."
        )

    def _ensure_schema(self, connection: sql.Connection) -> None:
        """Check the schema version, or create the tables if a writer opens a new database."""
        tables = sql.inspect(connection).get_table_names()
        version = connection.scalar(_SCHEMA.select()) if _SCHEMA.name in tables else None
        if version is None:
            if not self.is_writer or (self.is_sqlite and {*tables} - _METADATA.tables.keys()):
                raise InputError(f"{self.name} does not contain a jitaikit trial.")
            if self.is_sqlite:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            _METADATA.create_all(connection)
            connection.execute(_SCHEMA.insert(), {"version": SCHEMA_VERSION})
        elif version != SCHEMA_VERSION:
            raise InputError(
                f"{self.name} was written by a later jitaikit: its schema version is {version}, "
                f"and this release supports {SCHEMA_VERSION}. Upgrade jitaikit."
            )

    def _connect(self) -> sql.Connection:
        self.connection = connection = self.engine.connect()
        if self.is_sqlite:
            connection.exec_driver_sql("PRAGMA synchronous = FULL")
        elif self.is_writer:
            connection.exec_driver_sql("SET synchronous_commit = on")
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            lock_query = sql.select(sql.func.pg_try_advisory_lock(_ADVISORY_LOCK_KEY))
            while not connection.scalar(lock_query):
                if time.monotonic() > deadline:
                    self._disconnect()
                    raise self._make_lock_error()
                time.sleep(0.05)
        return connection

    @contextmanager
    def _use_connection(self) -> Iterator[sql.Connection]:
        """Connect if necessary, and convert database errors to `DatabaseUnavailableError`."""
        try:
            yield self.connection or self._connect()
        except SQLAlchemyError as error:
            self._disconnect()
            # Keep only the first line, because later lines can quote a participant's row.
            cause = str(getattr(error, "orig", None) or type(error).__name__).partition("\n")[0]
            raise DatabaseUnavailableError(f"{self.name} cannot be used: {cause}") from None

    def _disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection:
            with suppress(SQLAlchemyError):
                connection.close()

    def close(self) -> None:
        self._disconnect()
        self.exit_stack.close()

    def get_last_event_number(self) -> int:
        with self._use_connection() as connection:
            return connection.scalar(sql.select(sql.func.max(EVENTS.c.number))) or 0

    def append(self, number: int, event: Event, rows: bytes | None = None) -> None:
        """Store `event` durably. After `DatabaseUnavailableError`, it may or may not be stored."""
        now = get_utc_now().isoformat(timespec="milliseconds")
        cells = {"number": number, "received": now, "body": json.dumps(event.body), "rows": rows}
        with self._use_connection() as connection:
            connection.execute(_INSERT_EVENT, event._asdict() | cells)

    def _iter_chunks(
        self, columns: Sequence[str], condition: Any, after_number: int
    ) -> Iterator[Sequence[Any]]:
        last_number = self.get_last_event_number()
        query = sql.select(*(EVENTS.c[name] for name in columns)).where(condition)
        for offset in range(after_number, last_number, _EVENTS_PER_CHUNK):
            end_number = min(offset + _EVENTS_PER_CHUNK, last_number)
            chunk_query = query.where(EVENTS.c.number.between(offset + 1, end_number))
            with self._use_connection() as connection:
                yield connection.execute(chunk_query.order_by(EVENTS.c.number)).all()

    def iter_events(
        self, excluded_kinds: Sequence[str] = (), after_number: int = 0
    ) -> Iterator[Event]:
        condition = EVENTS.c.kind.not_in(excluded_kinds)
        for chunk in self._iter_chunks(Event._fields, condition, after_number):
            yield from (Event(kind, json.loads(body), *rest) for kind, body, *rest in chunk)

    def iter_row_chunks(self, after_number: int) -> Iterator[bytes]:
        """Yield the concatenated `rows` of the events after `after_number`, in event order."""
        for chunk in self._iter_chunks(["rows"], EVENTS.c.rows.is_not(None), after_number):
            yield b"".join([record[0] for record in chunk])

    def get_decision_body(self, participant: str, date: str, slot: int) -> dict[str, Any]:
        query = sql.select(EVENTS.c.body).where(_IS_DECISION)
        with self._use_connection() as connection:
            query = query.filter_by(participant=participant, date=date, slot=slot)
            return json.loads(connection.execute(query).scalar_one())
