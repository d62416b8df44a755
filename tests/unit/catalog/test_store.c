/* The state folder: its lock, its schema, fsck, gc, backup and its bound. */
#include "tests/unit/unit.h"

#include <sqlite3.h>
#include <stdlib.h>
#include <unistd.h>

#include "adapters/catalog/upkeep.h"
#include "adapters/store/blobs.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "tests/unit/catalog/rig.h"

static json_int_t collect(struct rig *rig)
{
    json_t *report = upkeep_gc(rig->catalog, &rig->err);
    assert_ok(rig, report);
    json_int_t removed = json_integer_value(json_object_get(report, "removed_files"));
    json_decref(report);
    return removed;
}

static void test_one_daemon_at_a_time_uses_a_state_folder(void **state)
{
    struct rig *rig = *state;
    char *upload = store_staging_folder(rig->store, &rig->err);
    struct store *second = NULL;
    assert_refused(rig, store_open(rig->state, &second, &rig->err), ERR_CONFLICT, "another lorad");
    assert_true(path_is_folder(upload));
    rig_reopen(rig);
    assert_false(path_is_folder(upload));
    free(upload);
}

static void assert_refused_untouched(struct rig *rig, enum error_code code, const char *part)
{
    const char *path = rig_path(rig, rig->state, STORE_CATALOG);
    struct file_row before, after;
    size_t entries = rig_file_count(rig, ".");
    assert_ok(rig, blob_read(path, NULL, NULL, &before, &rig->err));
    assert_refused(rig, store_open(rig->state, &rig->store, &rig->err), code, part);
    assert_ok(rig, blob_read(path, NULL, NULL, &after, &rig->err));
    assert_true(digest_equal(&before.blob, &after.blob));
    assert_int_equal(rig_file_count(rig, "."), entries);
}

static void run_sql(struct rig *rig, const char *sql)
{
    sqlite3 *db = NULL;
    assert_int_equal(sqlite3_open(rig_path(rig, rig->state, STORE_CATALOG), &db), SQLITE_OK);
    assert_int_equal(sqlite3_exec(db, sql, NULL, NULL, NULL), SQLITE_OK);
    sqlite3_close(db);
}

static void test_a_newer_or_foreign_database_is_refused_untouched(void **state)
{
    struct rig *rig = *state;
    rig_close(rig);
    run_sql(rig, "PRAGMA user_version = 999");
    assert_refused_untouched(rig, ERR_UNSUPPORTED, "schema 999");

    assert_ok(rig, folder_remove(rig->state, &rig->err) && folder_create(rig->state, &rig->err));
    run_sql(rig, "CREATE TABLE recipes (name)");
    assert_refused_untouched(rig, ERR_INVALID, "not a lorad catalog");
    rig_write(rig, rig->state, STORE_CATALOG, "a text file with the catalog's name");
    assert_refused_untouched(rig, ERR_CORRUPT, "not a database");
}

static void test_fsck_finds_a_corrupt_blob_and_adding_again_repairs_it(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    rig_add(rig, "fine", 2);
    assert_true(rig_is_clean(rig));
    rig_flip_last_byte(rig_weights_blob(rig, 1));

    json_t *report = upkeep_fsck(rig->catalog, &rig->err);
    const char *user = NULL;
    int clean = true;
    assert_int_equal(
        json_unpack(report, "{s:b, s:[{s:[s!]}!]}", "clean", &clean, "problems", "adapters", &user),
        0);
    assert_false(clean);
    assert_string_equal(user, "sql@1");
    json_decref(report);

    assert_false(rig_add(rig, "sql", 1).added);
    assert_true(rig_is_clean(rig));
    unlink(rig_weights_blob(rig, 2));
    assert_false(rig_is_clean(rig));
}

static void test_fsck_removes_a_corrupt_packed_copy(void **state)
{
    struct rig *rig = *state;
    struct digest digest = rig_add(rig, "sql", 1).digest;
    rig_flip_last_byte(rig_packed_copy(rig, &digest));
    assert_false(rig_is_clean(rig));
    assert_int_equal(rig_file_count(rig, STORE_PACKED), 0);
    assert_true(rig_is_clean(rig));
}

static void test_gc_spares_what_is_named_shared_or_held(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "kept", 1);
    rig_add(rig, "twin", 1);
    rig_add(rig, "running", 2);
    struct content *held = rig_version(rig, "running");
    assert_ok(rig, catalog_remove(rig->catalog, "twin", 0, ANY_VERSION, &rig->err));
    assert_ok(rig, catalog_remove(rig->catalog, "running", 0, ANY_VERSION, &rig->err));
    assert_int_equal(collect(rig), 0);

    content_release(held);
    struct digest stray = digest_of("stray", 5);
    rig_write(rig, rig_path(rig, rig->state, STORE_BLOBS), digest_text(&stray).text, "stray");
    assert_int_equal(collect(rig), 3); /* with the weights and their packed copy; not the config */
    assert_int_equal(rig_file_count(rig, STORE_BLOBS), 2);
    assert_true(rig_is_clean(rig));
}

static void test_a_backup_is_a_state_folder(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    rig_add(rig, "sql", 2);
    const char *backup = rig_path(rig, rig->folder, "backups/monday");
    json_t *report = upkeep_backup(rig->catalog, backup, &rig->err);
    assert_ok(rig, report);
    json_decref(report);
    rig_add(rig, "sql", 3);
    assert_refused(rig, upkeep_backup(rig->catalog, backup, &rig->err), ERR_CONFLICT, "not empty");

    rig_flip_last_byte(rig_weights_blob(rig, 1));
    const char *failed = rig_path(rig, rig->folder, "backups/tuesday");
    assert_refused(rig, upkeep_backup(rig->catalog, failed, &rig->err), ERR_CORRUPT, "corrupt");
    assert_int_equal(rmdir(failed), 0);

    free(rig->state);
    rig->state = xstrdup(backup);
    rig_reopen(rig);
    assert_string_equal(rig_label(rig, "sql"), "sql@2");
    assert_true(rig_is_clean(rig));
}

static void test_the_store_stays_within_its_bound(void **state)
{
    struct rig *rig = *state;
    rig->limits.store_bytes = 40000; /* An adapter takes 4 KiB of weights and some 11 KiB packed. */
    rig_reopen(rig);
    rig_add(rig, "a", 1);
    rig_add(rig, "b", 2);
    rig_add(rig, "same-as-b", 2);
    struct import_request request = {.name = "c", .source = rig_adapter(rig, 3)};
    assert_refused(rig, rig_import(rig, request, NULL), ERR_DISK_FULL, "--store-size is 39.1 KiB");
    assert_int_equal(rig_file_count(rig, STORE_PACKED), 2);
    assert_ok(rig, catalog_remove(rig->catalog, "a", 0, ANY_VERSION, &rig->err));
    assert_ok(rig, rig_import(rig, request, NULL));
    assert_true(rig_is_clean(rig));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_one_daemon_at_a_time_uses_a_state_folder),
        rig_test(test_a_newer_or_foreign_database_is_refused_untouched),
        rig_test(test_fsck_finds_a_corrupt_blob_and_adding_again_repairs_it),
        rig_test(test_fsck_removes_a_corrupt_packed_copy),
        rig_test(test_gc_spares_what_is_named_shared_or_held),
        rig_test(test_a_backup_is_a_state_folder),
        rig_test(test_the_store_stays_within_its_bound),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
