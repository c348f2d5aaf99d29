"""The database of a study, SQLite or PostgreSQL: Optuna's tables, a table of weights, and a lock among workers."""

import fcntl
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sql
from optuna import exceptions, storages

from densedisp_edge.errors import InputError, SetupError, require_extra

ADVISORY_LOCK_KEY = 0x646465  # any number that other programs on the server are unlikely to use
WEIGHTS_TABLE = sql.Table(
    "dde_weights",
    sql.MetaData(),
    sql.Column("study", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("trial", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("safetensors", sql.LargeBinary, nullable=False),
)


def parse_postgres_url(text: str) -> sql.URL:
    """Parse the value of `--storage`.

    Raises:
        InputError: `text` is malformed. The message omits it, because any part of a malformed URL may be the password.
        SetupError: The `postgres` extra is not installed.
    """
    error = InputError(
        "--storage is not of the form postgresql://user@host:port/database. Keep the password in PGPASSWORD or "
        "~/.pgpass; in a URL, write an @ in it as %40."
    )
    if not re.match(r"postgres(ql)?(\+psycopg2?)?://", text := text.strip()) or text.count("@") > 1:
        raise error
    try:
        url = sql.make_url(text).set(drivername="postgresql+psycopg")
    except (sql.exc.ArgumentError, ValueError):
        raise error from None
    printable_parts = [
        *(url.username, url.host, url.database),
        *url.query,
        *(value for key, value in url.query.items() if key != "password"),
    ]
    if "@" in text.partition("password=")[2] or re.search(r"(?i)(password|pwd)\s*[=:]", str(printable_parts)):
        raise error
    require_extra("postgres", "psycopg", purpose="A study in PostgreSQL")
    return url


@contextmanager
def _defer_suspension() -> Iterator[None]:
    """Deliver a SIGTSTP (Ctrl-Z) when the outermost block ends, so that no suspended worker holds a database lock."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread can set a signal handler
        yield
        return
    pending_signals: list[int] = []
    previous_handler = signal.signal(signal.SIGTSTP, lambda number, _frame: pending_signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTSTP, previous_handler)
        if pending_signals:
            os.kill(os.getpid(), signal.SIGTSTP)


class Database:
    """A connection to a SQLite file or a PostgreSQL URL. Missing tables are created; failures raise SetupError."""

    def __init__(self, location: Path | sql.URL) -> None:
        self._path = location if isinstance(location, Path) else None
        self._url = sql.URL.create("sqlite", database=str(location)) if isinstance(location, Path) else location
        self.name = str(self._path or f"The database {self._url.database or ''} at {self._url.host or 'this machine'}")
        self.study_option = "--out" if self._path else "--study"  # the option that selects another study
        engine_options = {
            "pool_pre_ping": True,
            "hide_parameters": True,
            "connect_args": {"timeout": 60} if self._path else {"connect_timeout": 10},
        }
        with self.guard_access():
            self._engine = sql.create_engine(self._url, **engine_options)
        with self.lock():
            # Optuna formats the URL as a template.
            url_template = self._url.render_as_string(hide_password=False).replace("{", "{{").replace("}", "}}")
            try:
                self.optuna_storage = storages.RDBStorage(url_template, engine_options)
            except RuntimeError as error:
                raise SetupError(
                    f"{self.name} was created by another version of Optuna. Run `optuna storage upgrade` on it, "
                    "or upgrade Optuna."
                ) from error
            WEIGHTS_TABLE.create(self._engine, checkfirst=True)

    @contextmanager
    def guard_access(self) -> Iterator[None]:
        """Enclose a database access: convert its errors to SetupError, and defer Ctrl-Z until it ends."""
        try:
            with _defer_suspension():
                yield
        except (sql.exc.SQLAlchemyError, exceptions.StorageInternalError) as error:
            root_error = error.__cause__ if isinstance(error, exceptions.StorageInternalError) else error
            cause = " ".join(str(getattr(root_error, "orig", None) or type(root_error).__name__).split("\n")[0].split())
            for password in filter(None, (self._url.password, *self._url.normalized_query.get("password", ()))):
                cause = cause.replace(str(password), "***")
            hint = "Restore it, or choose another --out" if self._path else "Fix that, then repeat the command"
            raise SetupError(f"{self.name} cannot be used ({cause}). {hint}.") from None

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Like `guard_access`, and exclude all other workers. The lock ends with its process or connection."""
        with self.guard_access():
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.with_name(f".{self._path.name}.lock").open("a") as lock_file:
                    fcntl.flock(lock_file, fcntl.LOCK_EX)
                    yield
            else:
                with self._engine.begin() as connection:
                    connection.execute(sql.select(sql.func.pg_advisory_xact_lock(ADVISORY_LOCK_KEY)))
                    yield

    def write_weights(self, study_id: int, optuna_number: int, content: bytes) -> None:
        """Store the safetensors file `content` as the weights of one trial."""
        with self.guard_access(), self._engine.begin() as connection:
            # A row may exist already, because SQLite reuses the id of a deleted study.
            connection.execute(WEIGHTS_TABLE.delete().filter_by(study=study_id, trial=optuna_number))
            connection.execute(WEIGHTS_TABLE.insert().values(study=study_id, trial=optuna_number, safetensors=content))

    def read_weights(self, study_id: int, optuna_number: int) -> bytes | None:
        """Return the content that `write_weights` stored, or None."""
        with self.guard_access(), self._engine.connect() as connection:
            return connection.scalar(
                sql.select(WEIGHTS_TABLE.c.safetensors).filter_by(study=study_id, trial=optuna_number)
            )
