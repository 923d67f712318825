//! The table of alerts.

use std::ops::Range;

use reticent_fusion::Alert;
use reticent_protocol::Round;
use reticent_service::storage::{Cbor, Database, Key};

use super::sql::to_key;

pub const CREATE_TABLE: &str = "
    CREATE TABLE alerts (
        id INTEGER PRIMARY KEY, start_round INTEGER NOT NULL, end_round INTEGER, alert BLOB NOT NULL
    );
";
/// A cleared alert is deleted once this many newer alerts have been raised.
const RETAINED_COUNT: u64 = 10_000;

pub fn save_alert(database: &Database, alert: &Alert) {
    database.execute_cached(
        "INSERT OR REPLACE INTO alerts VALUES (?, ?, ?, ?)",
        (Key(alert.id), to_key(alert.start_round), alert.end_round.map(to_key), Cbor(alert)),
    );
    database.execute_cached(
        "DELETE FROM alerts WHERE id <= ? AND end_round IS NOT NULL",
        [Key(alert.id.saturating_sub(RETAINED_COUNT))],
    );
}

pub fn load_alerts(database: &Database, rounds: Range<Round>, limit: usize) -> Vec<Alert> {
    let sql = "SELECT alert FROM alerts
               WHERE (end_round IS NULL OR end_round > ?) AND start_round < ?
               ORDER BY id DESC LIMIT ?";
    let parameters = [to_key(rounds.start), to_key(rounds.end), Key(limit as u64)];
    database.query_all(sql, parameters, |row| row.get(0).map(|Cbor(alert)| alert))
}
