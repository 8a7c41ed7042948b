//! SQLite. Statements and syncs run on the caller's thread, since a hop to another costs more than most of them.
//! A sync waits until nothing else is ready to run, so commits that come together share it.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicU64, Ordering},
};

use rusqlite::{Connection, OpenFlags, Transaction, TransactionBehavior, config::DbConfig, types::ValueRef};
use tokio::task::yield_now;

use super::{Error, Result, Sql, Value, value::Rows};
use crate::sql;

/// `secure_delete` overwrites cleared content. A reader of the file must not hold up the one writer for long.
/// `synchronous` leaves out only the sync after a commit, which [`Log`] makes.
const SETUP: &str = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON; \
    PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; PRAGMA busy_timeout = 100; SELECT 1 FROM sqlite_schema";
/// Above the number of statements that either program has.
const PREPARED_STATEMENTS: usize = 256;

/// Low enough that SQLite seldom has to checkpoint inside a commit, with its caller waiting.
const ROWS_PER_CHECKPOINT: u64 = 200;
/// About what a second of steady answers writes.
const BLANK_LOG_BYTES: u64 = 1 << 20;

pub fn connect(path: &Path) -> Result<Connection> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    connection.set_prepared_statement_cache_capacity(PREPARED_STATEMENTS);
    // Or a statement whose plan could depend on a parameter is compiled again at each use.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    Ok(connection.execute_batch(SETUP).map(|()| connection)?)
}

/// It never writes or checkpoints, so it is safe beside the owner.
pub fn connect_to_read(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?)
}

pub fn run(connection: &Connection, sql: &Sql) -> Result<Rows> {
    // To SQLite `$2` is a name, and `?2` the second parameter.
    let mut statement = connection.prepare_cached(&sql.text.replace('$', "?"))?;
    for (place, parameter) in (1..).zip(&sql.parameters) {
        match parameter {
            Value::Integer(number) => statement.raw_bind_parameter(place, number),
            Value::Text(text) => statement.raw_bind_parameter(place, text),
            Value::Bytes(bytes) => statement.raw_bind_parameter(place, bytes),
        }?;
    }
    let (mut found, mut rows) = (statement.raw_query(), Rows::default());
    while let Some(row) = found.next()? {
        if rows.columns.is_empty() {
            rows.columns = row.as_ref().column_names().into_iter().map(Into::into).collect();
        }
        rows.values.push((0..rows.columns.len()).map(|column| value(row.get_ref(column)?)).collect::<Result<_>>()?);
    }
    Ok(Rows { changed: connection.changes(), ..rows })
}

fn value(stored: ValueRef) -> Result<Value> {
    Ok(match stored {
        ValueRef::Null => Value::Text(None),
        ValueRef::Integer(number) => Value::Integer(Some(number)),
        ValueRef::Blob(bytes) => Value::Bytes(Some(bytes.into())),
        text => Value::Text(Some(text.as_str().map_err(|_| Error::Damaged)?.into())),
    })
}

/// The write-ahead log. It is read from its start, so a sync makes every earlier commit durable too.
pub struct Log {
    file: File,
    /// All three count the rows that the connection has changed, and what an earlier process left as one.
    committed: AtomicU64,
    checkpointed: AtomicU64,
    synced: AtomicU64,
}

impl Log {
    /// The file stays the same for as long as a connection is open.
    pub fn of(database: &Path) -> std::io::Result<Self> {
        let mut path = database.canonicalize()?.into_os_string();
        path.push("-wal");
        Ok(Self {
            file: File::options().write(true).open(path)?,
            committed: 1.into(),
            checkpointed: 0.into(),
            synced: 0.into(),
        })
    }

    pub fn note_commit(&self, connection: &Connection) {
        self.committed.store(connection.total_changes() + 1, Ordering::Relaxed);
    }

    /// True once for each [`ROWS_PER_CHECKPOINT`].
    pub fn is_checkpoint_due(&self) -> bool {
        let committed = self.committed.load(Ordering::Relaxed);
        let is_due = |before| (committed >= before + ROWS_PER_CHECKPOINT).then_some(committed);
        self.checkpointed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, is_due).is_ok()
    }

    /// Moves what it can of the log into the database. With `and_empty` it then leaves nothing in the log, or
    /// returns false because a reader is in the way.
    pub fn checkpoint(&self, connection: &Connection, and_empty: bool) -> Result<bool> {
        self.checkpointed.store(self.committed.load(Ordering::Relaxed), Ordering::Relaxed);
        let pragma = if and_empty { "PRAGMA wal_checkpoint(TRUNCATE)" } else { "PRAGMA wal_checkpoint(PASSIVE)" };
        let is_done = run(connection, &sql!(pragma))?.read::<(i64,)>()? == [(0,)];
        if and_empty && is_done {
            // It only saves time, so it may fail.
            let _ = self.fill_with_zeros(connection);
        }
        Ok(is_done)
    }

    /// A sync that must also grow the file takes half as long again. To SQLite, zeros are an empty log.
    fn fill_with_zeros(&self, connection: &Connection) -> anyhow::Result<()> {
        // An operator's own connection may have written since the checkpoint.
        let _write_lock = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
        if self.file.metadata()?.len() == 0 {
            let zeros = [0; 32 << 10];
            (0..BLANK_LOG_BYTES).step_by(zeros.len()).try_for_each(|at| self.file.write_all_at(&zeros, at))?;
            self.sync_now();
        }
        Ok(())
    }

    /// Returns once all that has been committed so far is on the disk.
    pub async fn sync(&self) {
        let wanted = self.committed.load(Ordering::Relaxed);
        let is_synced = || self.synced.load(Ordering::Relaxed) >= wanted;
        if !is_synced() {
            yield_now().await;
        }
        if !is_synced() {
            self.sync_now();
        }
    }

    fn sync_now(&self) {
        let covered = self.committed.load(Ordering::Relaxed);
        // The kernel reports this once and drops the pages, so a second try would succeed and lie.
        if let Err(error) = self.file.sync_data() {
            eprintln!("error: the disk did not take a commit, so nothing more is acknowledged: {error}");
            std::process::exit(1);
        }
        self.synced.fetch_max(covered, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_emptied_log_holds_nothing_old_and_a_crash_keeps_every_commit_around_it() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        File::create(at("live")).unwrap();
        let connection = connect(&at("live")).unwrap();
        connection.execute_batch("CREATE TABLE t (text); INSERT INTO t VALUES ('secret'), ('old')").unwrap();
        let after_a_crash = |name: &str| {
            for suffix in ["", "-wal"] {
                fs::copy(at(&format!("live{suffix}")), at(&format!("{name}{suffix}"))).unwrap();
            }
            let rows = run(&connect(&at(name)).unwrap(), &sql!("SELECT text FROM t")).unwrap();
            Vec::from_iter(rows.read::<(String,)>().unwrap().into_iter().map(|(text,)| text))
        };
        connection.execute_batch("DELETE FROM t WHERE text = 'secret'").unwrap();
        let log = Log::of(&at("live")).unwrap();
        assert!(log.checkpoint(&connection, true).unwrap());
        assert!(fs::read(at("live-wal")).unwrap() == [0; BLANK_LOG_BYTES as usize]);
        assert_eq!(after_a_crash("first"), ["old"]);
        connection.execute_batch("INSERT INTO t VALUES ('new')").unwrap();
        log.fill_with_zeros(&connection).unwrap();
        assert_eq!(after_a_crash("second"), ["old", "new"]);
    }
}
