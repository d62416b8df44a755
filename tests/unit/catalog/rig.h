/* rig.h - a state folder opened for a small made-up base, and adapters to put in it. */
#pragma once

#include "adapters/catalog/catalog.h"
#include "adapters/import/import.h"
#include "adapters/store/store.h"
#include "history/history.h"

#define RIG_PAGE_BYTES 4096
#define RIG_VOCAB 8

struct rig {
    char *folder; /* holds "state", "base" and the adapters' sources */
    char *state;
    struct model_config model;
    struct base_model base; /* these two may be changed before rig_reopen */
    struct catalog_limits limits;
    struct store *store;
    struct history *history;
    struct catalog *catalog;
    struct error err; /* of the last call that was given it */

    struct tokenizer *tokenizer;
    struct chat *chat;
    char **texts;
    size_t text_count;
};

/* cmocka's setup and teardown, with the open rig as the state. */
int rig_setup(void **state);
int rig_teardown(void **state);
#define rig_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, rig_teardown)

/* Checks a call that was given &rig->err. */
#define assert_ok(rig, call)                               \
    do {                                                   \
        if (!(call))                                       \
            fail_msg("%s: %s", #call, (rig)->err.message); \
    } while (0)
#define assert_refused(rig, call, expected_code, part)    \
    do {                                                  \
        assert_false(call);                               \
        assert_contains((rig)->err.message, part);        \
        assert_int_equal((rig)->err.code, expected_code); \
    } while (0)

void rig_open(struct rig *rig);
void rig_close(struct rig *rig);
void rig_reopen(struct rig *rig);

/* Every string that these return lasts as long as the rig. */
const char *rig_path(struct rig *rig, const char *folder, const char *name);
void rig_write(struct rig *rig, const char *folder, const char *name, const char *text);

/* A tokenizer.json in which "a" and "b" have these ids, 0 and 1 in the base's. */
void rig_write_tokenizer(struct rig *rig, const char *folder, int a, int b);

/* Writes a rank-4 adapter whose weights follow from the seed, and returns its folder. */
const char *rig_adapter(struct rig *rig, unsigned seed);
const char *rig_adapter_of_rank(struct rig *rig, unsigned seed, unsigned rank);

/* Imports, and keeps only the plain fields of the result. */
bool rig_import(struct rig *rig, struct import_request request, struct import_result *result);
struct import_result rig_add(struct rig *rig, const char *name, unsigned seed);

/* What a request for `text` gets: its label, or "" with rig->err. */
const char *rig_label(struct rig *rig, const char *text);

/* Held. */
struct content *rig_version(struct rig *rig, const char *text);

/* How many files an area of the store holds. */
size_t rig_file_count(struct rig *rig, const char *area);

const char *rig_weights_blob(struct rig *rig, unsigned seed);
const char *rig_packed_copy(struct rig *rig, const struct digest *digest);
void rig_flip_last_byte(const char *path);
bool rig_is_clean(struct rig *rig);
