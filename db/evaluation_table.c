#include "db/evaluation_table.h"

#include "base/os/clock.h"

/* SQLite stores a NaN as NULL. */
void db_put_evaluation(struct database *db, const char *name, uint32_t number,
                       const struct evaluation_row *evaluation)
{
    database_run(db,
                 "INSERT INTO evaluations SELECT name, number, ?3, base, ?4, ?5, ?6, ?7, ?8, ?9, "
                 "?10 FROM versions WHERE name = ?1 AND number = ?2 "
                 "ON CONFLICT DO UPDATE SET file = ?4, rows = ?5, loss = coalesce(?6, loss), "
                 "accuracy = coalesce(?7, accuracy), exact_match = coalesce(?8, exact_match), "
                 "valid_json = coalesce(?9, valid_json), time_ms = ?10",
                 BIND(TEXT(name), INTEGER(number), DIGEST(&evaluation->data),
                      TEXT(evaluation->file), INTEGER(evaluation->rows), REAL(evaluation->loss),
                      REAL(evaluation->accuracy), REAL(evaluation->exact_match),
                      REAL(evaluation->valid_json), INTEGER(clock_wall_ms())));
    database_run(db,
                 "DELETE FROM evaluations WHERE name = ?1 AND number = ?2 AND (data, base) IN ("
                 "SELECT data, base FROM evaluations WHERE name = ?1 AND number = ?2 "
                 "ORDER BY time_ms DESC LIMIT -1 OFFSET ?3)",
                 BIND(TEXT(name), INTEGER(number), INTEGER(KEPT_EVALUATIONS)));
}

static json_t *column_figure(sqlite3_stmt *row, int column)
{
    return sqlite3_column_type(row, column) == SQLITE_NULL
               ? json_null()
               : json_finite(sqlite3_column_double(row, column));
}

json_t *db_evaluations(struct database *db, const char *name, uint32_t number)
{
    json_t *evaluations = json_array();
    sqlite3_stmt *row =
        database_query(db,
                       "SELECT data, file, rows, loss, accuracy, exact_match, valid_json, time_ms "
                       "FROM evaluations JOIN versions USING (name, number, base) "
                       "WHERE name = ? AND number = ? ORDER BY time_ms DESC",
                       BIND(TEXT(name), INTEGER(number)));
    while (database_next(db, row))
        json_array_append_new(evaluations,
                              json_pack("{s:o, s:o, s:I, s:o, s:o, s:o, s:o, s:I}", "data",
                                        json_text(column_text(row, 0)), "file",
                                        json_text(column_text(row, 1)), "rows",
                                        sqlite3_column_int64(row, 2), "loss", column_figure(row, 3),
                                        "accuracy", column_figure(row, 4), "exact_match",
                                        column_figure(row, 5), "valid_json", column_figure(row, 6),
                                        "time_ms", sqlite3_column_int64(row, 7)));
    return evaluations;
}
