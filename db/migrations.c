#include "db/migrations.h"

#include "base/memory.h"

/* NOLINTBEGIN(bugprone-suspicious-missing-comma): a statement spans several literals. */
static const char *const migration_1[] = {
    "CREATE TABLE settings (\n"
    "  key TEXT PRIMARY KEY,\n"
    "  value TEXT NOT NULL\n"
    ") WITHOUT ROWID",

    "CREATE TABLE bases (\n"
    "  fingerprint TEXT NOT NULL,\n"
    "  source TEXT NOT NULL,\n"
    "  hub_commit TEXT,\n"
    "  served_ms INTEGER NOT NULL,\n"
    "  PRIMARY KEY (fingerprint, source)\n"
    ") WITHOUT ROWID",

    "CREATE TABLE contents (\n"
    "  digest TEXT PRIMARY KEY,\n"
    "  tokenizer TEXT,\n"
    "  chat TEXT,\n"
    "  end_tokens TEXT,\n"
    "  packing TEXT NOT NULL,\n"
    "  pages INTEGER NOT NULL,\n"
    "  rank INTEGER NOT NULL,\n"
    "  features INTEGER NOT NULL,\n"
    "  vocab INTEGER NOT NULL,\n"
    "  unmixable TEXT,\n"
    "  details TEXT NOT NULL\n"
    ") WITHOUT ROWID",

    "CREATE TABLE files (\n"
    "  content TEXT NOT NULL REFERENCES contents ON DELETE CASCADE,\n"
    "  name TEXT NOT NULL,\n"
    "  blob TEXT NOT NULL,\n"
    "  size_bytes INTEGER NOT NULL,\n"
    "  PRIMARY KEY (content, name)\n"
    ") WITHOUT ROWID",
    "CREATE INDEX files_by_blob ON files (blob)",

    "CREATE TABLE adapters (\n"
    "  name TEXT PRIMARY KEY,\n"
    "  live INTEGER,\n"
    "  previous INTEGER,\n"
    "  canary INTEGER,\n"
    "  canary_share REAL NOT NULL CHECK (canary_share >= 0 AND canary_share < 1),\n"
    "  pinned INTEGER NOT NULL,\n"
    "  disabled INTEGER NOT NULL,\n"
    "  FOREIGN KEY (name, live) REFERENCES versions DEFERRABLE INITIALLY DEFERRED,\n"
    "  FOREIGN KEY (name, previous) REFERENCES versions DEFERRABLE INITIALLY DEFERRED,\n"
    "  FOREIGN KEY (name, canary) REFERENCES versions DEFERRABLE INITIALLY DEFERRED\n"
    ") WITHOUT ROWID",

    "CREATE TABLE versions (\n"
    "  name TEXT NOT NULL REFERENCES adapters ON DELETE CASCADE,\n"
    "  number INTEGER NOT NULL CHECK (number > 0),\n"
    "  content TEXT NOT NULL REFERENCES contents,\n"
    "  base TEXT NOT NULL,\n"
    "  source TEXT NOT NULL,\n"
    "  hub_commit TEXT,\n"
    "  restricted INTEGER NOT NULL,\n"
    "  added_ms INTEGER NOT NULL,\n"
    "  warnings TEXT NOT NULL,\n"
    "  PRIMARY KEY (name, number)\n"
    ") WITHOUT ROWID",
    "CREATE INDEX versions_by_content ON versions (content)",

    "CREATE TABLE numbers (\n"
    "  name TEXT NOT NULL,\n"
    "  number INTEGER NOT NULL,\n"
    "  content TEXT NOT NULL,\n"
    "  PRIMARY KEY (name, number)\n"
    ") WITHOUT ROWID",

    "CREATE TABLE api_keys (\n"
    "  name TEXT PRIMARY KEY,\n"
    "  secret_digest TEXT NOT NULL UNIQUE,\n"
    "  adapters TEXT NOT NULL,\n"
    "  max_concurrent INTEGER NOT NULL,\n"
    "  added_ms INTEGER NOT NULL\n"
    ") WITHOUT ROWID",

    "CREATE TABLE usage (\n"
    "  name TEXT NOT NULL,\n"
    "  number INTEGER NOT NULL,\n"
    "  requests INTEGER NOT NULL,\n"
    "  errors INTEGER NOT NULL,\n"
    "  prompt_tokens INTEGER NOT NULL,\n"
    "  output_tokens INTEGER NOT NULL,\n"
    "  first_token_us INTEGER NOT NULL,\n"
    "  duration_us INTEGER NOT NULL,\n"
    "  last_used_ms INTEGER NOT NULL,\n"
    "  PRIMARY KEY (name, number)\n"
    ") WITHOUT ROWID",

    "CREATE TABLE events (\n"
    "  id INTEGER PRIMARY KEY AUTOINCREMENT,\n"
    "  time_ms INTEGER NOT NULL,\n"
    "  kind TEXT NOT NULL,\n"
    "  residency INTEGER NOT NULL,\n"
    "  subject TEXT,\n"
    "  name TEXT,\n"
    "  content TEXT,\n"
    "  device TEXT,\n"
    "  message TEXT NOT NULL\n"
    ")",
    "CREATE INDEX events_by_residency ON events (residency, id)",
    "CREATE INDEX events_by_name ON events (name, id)",
    "CREATE INDEX events_by_content ON events (content, id)",

    "CREATE TABLE swaps (\n"
    "  id INTEGER PRIMARY KEY,\n"
    "  time_ms INTEGER NOT NULL,\n"
    "  stage TEXT NOT NULL,\n"
    "  subject TEXT NOT NULL,\n"
    "  content TEXT NOT NULL,\n"
    "  device TEXT,\n"
    "  size_bytes INTEGER NOT NULL,\n"
    "  duration_us INTEGER NOT NULL\n"
    ")",
    "CREATE INDEX swaps_by_time ON swaps (stage, time_ms)",

    "CREATE TABLE last_swaps (\n"
    "  content TEXT NOT NULL,\n"
    "  stage TEXT NOT NULL,\n"
    "  duration_us INTEGER NOT NULL,\n"
    "  PRIMARY KEY (content, stage)\n"
    ") WITHOUT ROWID",

    "CREATE TABLE memory_samples (\n"
    "  id INTEGER PRIMARY KEY,\n"
    "  time_ms INTEGER NOT NULL,\n"
    "  device TEXT NOT NULL,\n"
    "  adapters INTEGER NOT NULL,\n"
    "  kv INTEGER NOT NULL,\n"
    "  cached INTEGER NOT NULL,\n"
    "  free INTEGER NOT NULL\n"
    ")",
    "CREATE INDEX memory_samples_by_time ON memory_samples (time_ms)",
    NULL,
};

static const char *const migration_2[] = {
    "ALTER TABLE versions ADD COLUMN defaults TEXT",
    "ALTER TABLE numbers ADD COLUMN defaults TEXT",
    "ALTER TABLE numbers ADD COLUMN name_removed INTEGER NOT NULL DEFAULT 0",
    "UPDATE numbers SET name_removed = name NOT IN (SELECT name FROM adapters)",
    "CREATE INDEX numbers_by_content ON numbers (name, content)",

    "ALTER TABLE events ADD COLUMN actor TEXT",
    "ALTER TABLE api_keys ADD COLUMN tokens_per_minute INTEGER NOT NULL DEFAULT 0",

    "CREATE TABLE revoked_keys (\n"
    "  secret_digest TEXT PRIMARY KEY,\n"
    "  revoked_ms INTEGER NOT NULL\n"
    ") WITHOUT ROWID",

    "CREATE TABLE meter (\n"
    "  span_s INTEGER NOT NULL,\n"
    "  start_s INTEGER NOT NULL,\n"
    "  key TEXT NOT NULL,\n"
    "  adapter TEXT NOT NULL,\n"
    "  requests INTEGER NOT NULL,\n"
    "  prompt_tokens INTEGER NOT NULL,\n"
    "  cached_tokens INTEGER NOT NULL,\n"
    "  output_tokens INTEGER NOT NULL,\n"
    "  PRIMARY KEY (span_s, start_s, key, adapter)\n"
    ") WITHOUT ROWID",

    "CREATE TABLE evaluations (\n"
    "  name TEXT NOT NULL,\n"
    "  number INTEGER NOT NULL,\n"
    "  data TEXT NOT NULL,\n"
    "  base TEXT NOT NULL,\n"
    "  file TEXT NOT NULL,\n"
    "  rows INTEGER NOT NULL,\n"
    "  loss REAL,\n"
    "  accuracy REAL,\n"
    "  exact_match REAL,\n"
    "  valid_json REAL,\n"
    "  time_ms INTEGER NOT NULL,\n"
    "  PRIMARY KEY (name, number, data, base),\n"
    "  FOREIGN KEY (name, number) REFERENCES versions ON DELETE CASCADE\n"
    ") WITHOUT ROWID",

    "ALTER TABLE adapters ADD COLUMN canary_since_ms INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE adapters ADD COLUMN canary_guarded INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE adapters ADD COLUMN canary_evidence BLOB",
    "ALTER TABLE numbers ADD COLUMN guard_ended_ms INTEGER",
    "ALTER TABLE numbers ADD COLUMN guard_reason TEXT",

    "CREATE TABLE lora_modules (\n"
    "  name TEXT PRIMARY KEY,\n"
    "  content TEXT NOT NULL,\n"
    "  files TEXT NOT NULL,\n"
    "  defaults TEXT NOT NULL\n"
    ") WITHOUT ROWID",
    NULL,
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */

const char *const *const migrations[] = {migration_1, migration_2};
const int migration_count = COUNT_OF(migrations);
