/* Names, versions, canaries and mixes, and what a restart keeps of them. */
#include "tests/unit/unit.h"

#include <stdio.h>
#include <stdlib.h>

#include "adapters/catalog/state.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "tests/unit/catalog/rig.h"

#define assert_resolves(rig, text, label) assert_string_equal(rig_label(rig, text), label)
#define assert_unresolved(rig, text, code, part) \
    assert_refused(rig, *rig_label(rig, text), code, part)

static bool promote(struct rig *rig, const char *name, uint32_t number, double share)
{
    return catalog_promote(rig->catalog, name, number, share, GUARD_AS_IS, ANY_VERSION, &rig->err);
}

static bool roll_back(struct rig *rig, const char *name)
{
    return catalog_rollback(rig->catalog, name, ANY_VERSION, &rig->err);
}

static bool remove_version(struct rig *rig, const char *name, uint32_t number)
{
    return catalog_remove(rig->catalog, name, number, ANY_VERSION, &rig->err);
}

static struct selection resolve(struct rig *rig, const char *text)
{
    struct selection selection;
    assert_ok(rig, catalog_resolve(rig->catalog, text, NULL, &selection, &rig->err));
    return selection;
}

static void test_a_version_is_found_by_name_number_or_digest(void **state)
{
    struct rig *rig = *state;
    struct digest first = rig_add(rig, "sql", 1).digest;
    rig_add(rig, "sql", 2);
    assert_resolves(rig, "sql", "sql@2");
    assert_resolves(rig, "sql@1", "sql@1");
    char text[100];
    snprintf(text, sizeof text, "sql@sha256:%s", digest_text(&first).text);
    assert_resolves(rig, text, "sql@1");
    text[strlen("sql@sha256:") + 8] = '\0';
    assert_resolves(rig, text, "sql@1");

    const char *missing[] = {"sql@3", "sql@0", "sql@", "sql@4294967297", "sql@sha256:00000000"};
    for (size_t i = 0; i < COUNT_OF(missing); i++)
        assert_unresolved(rig, missing[i], ERR_NOT_FOUND, "has no version");
    assert_unresolved(rig, "sqll", ERR_NOT_FOUND, "did you mean 'sql'");
    assert_unresolved(rig, "", ERR_NOT_FOUND, "no adapter is named");
}

static void test_hidden_names_neither_resolve_nor_are_suggested(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "acme/sql", 1);
    rig_add(rig, "acne/sql", 2);
    struct selection selection;
    const char *hidden[] = {"acne/sql", "acne/sql@1", "acme/sql:1+acne/sql:1"};
    for (size_t i = 0; i < COUNT_OF(hidden); i++)
        assert_refused(rig,
                       catalog_resolve(rig->catalog, hidden[i], "acme/*", &selection, &rig->err),
                       ERR_NOT_FOUND, "did you mean 'acme/sql'");
}

static void test_names_are_printable_text_and_never_paths(void **state)
{
    struct rig *rig = *state;
    const char *good[] = {"../../x", "a'); DROP TABLE adapters; --", "%n%s", "法律/契約", "c++:1"};
    for (size_t i = 0; i < COUNT_OF(good); i++)
        rig_add(rig, good[i], 1);
    rig_reopen(rig);
    for (size_t i = 0; i < COUNT_OF(good); i++)
        assert_contains(rig_label(rig, good[i]), good[i]);

    char too_long[MAX_NAME_BYTES + 2] = {0};
    memset(too_long, 'x', MAX_NAME_BYTES + 1);
    const char *bad[] = {"",   "a@1",          "a\n",  "\x1b[2J", "\xff",
                         " a", "\xe2\x80\xa8", "base", too_long};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(catalog_check_name(rig->catalog, bad[i], &rig->err));
}

static void test_a_restart_keeps_every_change(void **state)
{
    struct rig *rig = *state;
    rig->base.commit = "0123456789012345678901234567890123456789";
    rig_reopen(rig);
    for (unsigned seed = 1; seed <= 3; seed++)
        rig_add(rig, "sql", seed);
    rig_add(rig, "off", 4);
    assert_ok(rig, roll_back(rig, "sql") && promote(rig, "sql", 1, 0.25));
    assert_ok(rig, catalog_set_pinned(rig->catalog, "sql", true, 2, &rig->err));
    assert_ok(rig, catalog_set_disabled(rig->catalog, "off", true, 1, &rig->err));
    assert_ok(rig, catalog_set_setting(rig->catalog, "fraction", "0.3", &rig->err));
    rig_reopen(rig);

    struct adapter_list list = catalog_list(rig->catalog, "s*");
    assert_int_equal(list.count, 1);
    struct adapter_row row = list.rows[0];
    assert_true(row.live == 2 && row.previous == 3 && row.canary == 1 && row.canary_share == 0.25);
    assert_true(row.pinned && !row.disabled && row.version_count == 3 && row.content->rank == 4);
    adapter_list_free(&list);
    assert_unresolved(rig, "off@1", ERR_CONFLICT, "disabled");
    content_release(rig_version(rig, "off"));

    char *fraction = catalog_setting(rig->catalog, "fraction");
    assert_string_equal(fraction, "0.3");
    free(fraction);
    char commit[HUB_COMMIT_BYTES];
    assert_false(store_base_commit(rig->store, "acme/other", commit));
    assert_true(store_base_commit(rig->store, "acme/base", commit));
    assert_string_equal(commit, rig->base.commit);
}

static void test_known_content_does_not_undo_a_rollback(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    assert_refused(rig, roll_back(rig, "sql"), ERR_CONFLICT, "no earlier version");
    rig_add(rig, "sql", 2);
    assert_ok(rig, roll_back(rig, "sql"));
    struct import_result again = rig_add(rig, "sql", 2);
    assert_true(again.number == 2 && !again.added && !again.live);
    assert_resolves(rig, "sql", "sql@1");
}

static void test_numbers_are_never_reused(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    rig_add(rig, "sql", 2);
    assert_refused(rig, remove_version(rig, "sql", 2), ERR_CONFLICT, "is the live version");
    assert_ok(rig, remove_version(rig, "sql", 1));
    assert_refused(rig, roll_back(rig, "sql"), ERR_CONFLICT, "no earlier version");
    assert_ok(rig, remove_version(rig, "sql", 0));
    rig_reopen(rig);
    assert_int_equal(catalog_count(rig->catalog), 0);
    assert_int_equal(rig_add(rig, "sql", 1).number, 3);

    struct import_request request = {.name = "sql", .source = rig_adapter(rig, 9), .number = 2};
    assert_refused(rig, rig_import(rig, request, NULL), ERR_CONFLICT, "never reused");
    request.number = 7;
    assert_ok(rig, rig_import(rig, request, NULL));
    request = (struct import_request){
        .name = "sql", .source = rig_adapter(rig, 2), .number = 2, .no_promote = true};
    assert_ok(rig, rig_import(rig, request, NULL));
    assert_resolves(rig, "sql@2", "sql@2");
    assert_resolves(rig, "sql", "sql@7");
    assert_int_equal(rig_add(rig, "sql", 5).number, 8);
}

static void test_a_change_from_a_stale_view_is_refused(void **state)
{
    struct rig *rig = *state;
    struct catalog *catalog = rig->catalog;
    struct error *err = &rig->err;
    rig_add(rig, "sql", 1);
    rig_add(rig, "sql", 2);
    const char *now = "is now 2, not 1";
    assert_refused(rig, catalog_promote(catalog, "sql", 1, 1, GUARD_AS_IS, 1, err), ERR_CONFLICT,
                   now);
    assert_refused(rig, catalog_rollback(catalog, "sql", 1, err), ERR_CONFLICT, now);
    assert_refused(rig, catalog_remove(catalog, "sql", 0, 1, err), ERR_CONFLICT, now);
    struct import_request request = {
        .name = "sql", .source = rig_adapter(rig, 3), .expected_live = &(uint32_t){1}};
    assert_refused(rig, rig_import(rig, request, NULL), ERR_CONFLICT, now);
    assert_resolves(rig, "sql", "sql@2");
}

static void test_a_canary_gets_its_share_until_a_rollback(void **state)
{
    struct rig *rig = *state;
    struct import_request request = {
        .name = "sql", .source = rig_adapter(rig, 1), .no_promote = true};
    assert_ok(rig, rig_import(rig, request, NULL));
    assert_unresolved(rig, "sql", ERR_CONFLICT, "no live version");
    assert_refused(rig, promote(rig, "sql", 1, 0.1), ERR_CONFLICT, "no live version");
    rig_add(rig, "sql", 2);
    assert_refused(rig, promote(rig, "sql", 1, 1.5), ERR_INVALID, "between 0 and 1");
    assert_refused(rig, promote(rig, "sql", 2, 0.1), ERR_CONFLICT, "is the live version");
    assert_ok(rig, promote(rig, "sql", 1, 0.1));

    int canaries = 0;
    for (int i = 0; i < 1000; i++)
        canaries += strcmp(rig_label(rig, "sql"), "sql@1") == 0;
    assert_in_range(canaries, 95, 105);
    assert_ok(rig, roll_back(rig, "sql"));
    for (int i = 0; i < 50; i++)
        assert_resolves(rig, "sql", "sql@2");
}

static void test_equal_mixes_are_equal_lists(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "a", 1);
    rig_add(rig, "b", 2);
    rig_add(rig, "same-as-a", 1);
    struct selection one = resolve(rig, "a:0.75+b:-0.5");
    struct selection same = resolve(rig, "b@1:-.5e+0+same-as-a:0.5+a:25e-2");
    struct selection other = resolve(rig, "a:-0.5+b:0.75");
    assert_string_equal(one.label, "a@1:0.75+b@1:-0.5");
    assert_int_equal(same.count, 2);
    for (int i = 0; i < 2; i++)
        assert_true(one.terms[i].content == same.terms[i].content &&
                    one.terms[i].weight == same.terms[i].weight);
    assert_true(digest_equal(&one.digest, &same.digest));
    assert_false(digest_equal(&one.digest, &other.digest));
    selection_free(&one);
    selection_free(&same);
    selection_free(&other);
}

static void test_catalog_names_win_over_the_mix_syntax(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "a", 1);
    rig_add(rig, "c++", 2);
    assert_resolves(rig, "a:1", "a@1");
    assert_resolves(rig, "c++:2+a:3", "c++@1:2+a@1:3");
    assert_resolves(rig, "c++:2 + a:3", "c++@1:2+a@1:3");
    rig_add(rig, "c++:2+a:3", 3);
    assert_resolves(rig, "c++:2+a:3", "c++:2+a:3@1");

    assert_unresolved(rig, "a:1+nobody:1", ERR_NOT_FOUND, "'nobody'");
    assert_unresolved(rig, "a:1+", ERR_INVALID, "NAME:WEIGHT");
    assert_unresolved(rig, "a:1+a:nan", ERR_INVALID, "NAME:WEIGHT");
    assert_unresolved(rig, "a:1e999", ERR_INVALID, "must be between");
    struct buffer many = {0};
    for (int i = 0; i < MAX_MIX_TERMS; i++)
        buffer_append_text(&many, i ? "+a:1" : "a:1");
    assert_resolves(rig, many.data, "a@1:16");
    buffer_append_text(&many, "+a:1");
    assert_unresolved(rig, many.data, ERR_INVALID, "at most 16");
    buffer_free(&many);
}

static void test_another_base_serves_nothing_until_rebase(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "a", 1);
    rig_add(rig, "twin", 1);
    rig_add(rig, "damaged", 2);
    rig_flip_last_byte(rig_weights_blob(rig, 2));
    rig->base.fingerprint = digest_of("second", 6);
    rig_reopen(rig);
    assert_false(rig_add(rig, "a", 1).added);
    assert_unresolved(rig, "a", ERR_CONFLICT, "another base model");

    json_t *report = catalog_rebase(rig->catalog, "[ad]*", &rig->err);
    assert_string_equal(json_string_value(json_array_get(json_object_get(report, "rebased"), 0)),
                        "a@1");
    json_t *failure = json_array_get(json_object_get(report, "failed"), 0);
    assert_contains(json_string_value(json_object_get(failure, "error")), "corrupt");
    json_decref(report);
    for (int restarts = 0; restarts < 2; restarts++, rig_reopen(rig)) {
        assert_resolves(rig, "a", "a@1");
        assert_unresolved(rig, "twin", ERR_CONFLICT, "rebase");
        assert_unresolved(rig, "damaged", ERR_CONFLICT, "rebase");
    }
}

static void test_opening_reads_no_adapter_file(void **state)
{
    struct rig *rig = *state;
    uint64_t size_bytes = rig_add(rig, "sql", 1).size_bytes;
    rig_close(rig);
    assert_ok(rig, folder_remove(rig_path(rig, rig->state, STORE_BLOBS), &rig->err) &&
                       folder_remove(rig_path(rig, rig->state, STORE_PACKED), &rig->err));
    rig_open(rig);
    struct content *content = rig_version(rig, "sql");
    assert_int_equal(content->size_bytes, size_bytes);
    content_release(content);
}

static void test_pruning_spares_live_rollback_canary_and_leased_versions(void **state)
{
    struct rig *rig = *state;
    rig->limits.keep_versions = 1;
    rig_reopen(rig);
    rig_add(rig, "sql", 1);
    struct selection running = resolve(rig, "sql");
    for (unsigned seed = 2; seed <= 4; seed++)
        rig_add(rig, "sql", seed);
    for (unsigned seed = 5; seed <= 7; seed++) {
        struct import_request request = {
            .name = "sql", .source = rig_adapter(rig, seed), .no_promote = true};
        assert_ok(rig,
                  rig_import(rig, request, NULL) && (seed != 5 || promote(rig, "sql", 5, 0.5)));
    }
    const char *kept[] = {"sql@1", "sql@3", "sql@4", "sql@5", "sql@7"};
    for (size_t i = 0; i < COUNT_OF(kept); i++)
        assert_resolves(rig, kept[i], kept[i]);
    assert_int_equal(rig_file_count(rig, STORE_PACKED), COUNT_OF(kept));
    assert_false(path_is_file(rig_weights_blob(rig, 2)) || path_is_file(rig_weights_blob(rig, 6)));

    selection_free(&running);
    assert_ok(rig, promote(rig, "sql", 4, 1));
    assert_unresolved(rig, "sql@1", ERR_NOT_FOUND, "has no version");
}

static void test_resolving_does_not_wait_for_a_commit(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "sql", 1);
    pthread_mutex_lock(&rig->catalog->changing);
    database_begin_write(rig->catalog->db);
    const char *label = rig_label(rig, "sql");
    struct adapter_list list = catalog_list(rig->catalog, NULL);
    assert_ok(rig, database_finish(rig->catalog->db, &rig->err));
    pthread_mutex_unlock(&rig->catalog->changing);
    assert_string_equal(label, "sql@1");
    assert_int_equal(list.count, 1);
    adapter_list_free(&list);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_a_version_is_found_by_name_number_or_digest),
        rig_test(test_hidden_names_neither_resolve_nor_are_suggested),
        rig_test(test_names_are_printable_text_and_never_paths),
        rig_test(test_a_restart_keeps_every_change),
        rig_test(test_known_content_does_not_undo_a_rollback),
        rig_test(test_numbers_are_never_reused),
        rig_test(test_a_change_from_a_stale_view_is_refused),
        rig_test(test_a_canary_gets_its_share_until_a_rollback),
        rig_test(test_equal_mixes_are_equal_lists),
        rig_test(test_catalog_names_win_over_the_mix_syntax),
        rig_test(test_another_base_serves_nothing_until_rebase),
        rig_test(test_opening_reads_no_adapter_file),
        rig_test(test_pruning_spares_live_rollback_canary_and_leased_versions),
        rig_test(test_resolving_does_not_wait_for_a_commit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
