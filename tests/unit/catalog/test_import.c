/* What an import takes, what it keeps, and an adapter's own tokenizer, template and end tokens. */
#include "tests/unit/unit.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "adapters/catalog/upkeep.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "tests/unit/catalog/rig.h"
#include "text/chat/chat.h"
#include "text/tokenizer/tokenizer.h"

#define WEIGHTS "adapter_model.safetensors"

static bool add_from(struct rig *rig, const char *source, struct import_result *result)
{
    return rig_import(rig, (struct import_request){.name = "x", .source = source}, result);
}

static void assert_nothing_kept(struct rig *rig)
{
    assert_int_equal(catalog_count(rig->catalog), 0);
    assert_int_equal(rig_file_count(rig, STORE_BLOBS) + rig_file_count(rig, STORE_PACKED) +
                         rig_file_count(rig, STORE_STAGING),
                     0);
}

static void test_one_adapter_however_it_is_given_is_one_version(void **state)
{
    struct rig *rig = *state;
    const char *folder = rig_adapter(rig, 1);
    rig_write(rig, folder, "optimizer.pt", "not for inference");
    const char *respelled = rig_path(rig, rig->folder, "données à part");
    rig_write(rig, respelled, "adapter_config.json",
              "\xef\xbb\xbf{\"target_modules\": [\"q_proj\"],\r\n\"lora_alpha\": 16.0, \"r\": 4, "
              "\"peft_type\": \"LORA\"}");
    assert_int_equal(symlink(rig_path(rig, folder, WEIGHTS), rig_path(rig, respelled, WEIGHTS)), 0);

    const char *sources[] = {folder, rig_path(rig, folder, ""), rig_path(rig, folder, WEIGHTS),
                             respelled};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        struct import_result result;
        assert_ok(rig, add_from(rig, sources[i], &result));
        assert_true(result.number == 1 && result.added == (i == 0));
    }
    assert_int_equal(rig_file_count(rig, STORE_BLOBS), 2);
}

static void test_only_files_that_affect_inference_are_wanted(void **state)
{
    (void)state;
    const char *wanted[] = {"adapter_config.json", WEIGHTS, "adapter_model.bin", "tokenizer.json",
                            "additional_chat_templates/tool_use.jinja"};
    const char *unwanted[] = {"optimizer.pt", "", "../tokenizer.json", "/adapter_config.json"};
    for (size_t i = 0; i < COUNT_OF(wanted); i++)
        assert_true(import_wants_file(wanted[i]));
    for (size_t i = 0; i < COUNT_OF(unwanted); i++)
        assert_false(import_wants_file(unwanted[i]));
}

static void test_what_looks_like_a_path_never_goes_to_the_hub(void **state)
{
    struct rig *rig = *state;
    char *before = getcwd(NULL, 0);
    assert_int_equal(chdir(rig->folder), 0);
    const char *paths[] = {"/no/such", "./acme/sql", "../acme/sql",
                           "~/sql",    "sql",        "base/mistyped"};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        assert_refused(rig, add_from(rig, paths[i], NULL), ERR_NOT_FOUND, "no such file or folder");
    assert_refused(rig, add_from(rig, "acme/sql", NULL), ERR_UNAVAILABLE, "acme/sql");
    assert_nothing_kept(rig);

    assert_ok(rig, folder_create("acme", &rig->err));
    assert_int_equal(symlink(rig_adapter(rig, 1), "acme/sql"), 0);
    struct import_request hub_only = {.name = "x", .source = "acme/sql", .origin = IMPORT_HUB};
    assert_refused(rig, rig_import(rig, hub_only, NULL), ERR_UNAVAILABLE, "acme/sql");
    assert_ok(rig, add_from(rig, "acme/sql", NULL));
    assert_int_equal(chdir(before), 0);
    free(before);
}

static void test_an_upload_is_recorded_under_its_source(void **state)
{
    struct rig *rig = *state;
    struct import_request request = {.name = "x",
                                     .source = "/home/ada/sql",
                                     .origin = IMPORT_STAGED,
                                     .staged_folder = rig_adapter(rig, 1)};
    assert_ok(rig, rig_import(rig, request, NULL));
    struct adapter_list list = catalog_list(rig->catalog, "x");
    assert_string_equal(list.rows[0].source, "/home/ada/sql");
    adapter_list_free(&list);
}

static void test_a_refusal_names_the_source_and_keeps_nothing(void **state)
{
    struct rig *rig = *state;
    const char *folder = rig_adapter(rig, 1);
    struct import_request large = {.name = "x", .source = folder, .max_bytes = 4096};
    assert_refused(rig, rig_import(rig, large, NULL), ERR_TOO_LARGE, "may take 4.0 KiB");
    assert_int_equal(truncate(rig_path(rig, folder, WEIGHTS), 2000), 0);
    assert_refused(rig, add_from(rig, folder, NULL), ERR_INVALID, WEIGHTS);
    assert_contains(rig->err.message, "adapter-1-4");
    assert_null(strstr(rig->err.message, STORE_STAGING));
    assert_nothing_kept(rig);
}

static void test_a_dry_run_measures_and_keeps_nothing(void **state)
{
    struct rig *rig = *state;
    struct import_result checked;
    struct import_request request = {.source = rig_adapter(rig, 1), .dry_run = true};
    assert_ok(rig, rig_import(rig, request, &checked));
    assert_nothing_kept(rig);
    struct import_result added = rig_add(rig, "x", 1);
    assert_true(digest_equal(&checked.digest, &added.digest));
    assert_int_equal(checked.size_bytes, added.size_bytes);
}

struct canceller {
    enum import_stage stage;
    atomic_bool cancel;
};

static void cancel_in_stage(void *context, enum import_stage stage, uint64_t done, uint64_t total)
{
    struct canceller *canceller = context;
    assert_true(done <= total && stage <= canceller->stage);
    canceller->cancel = stage == canceller->stage;
}

static void test_cancelling_in_any_stage_keeps_nothing(void **state)
{
    struct rig *rig = *state;
    for (enum import_stage stage = IMPORT_DOWNLOAD; stage <= IMPORT_PACK; stage++) {
        struct canceller canceller = {stage, false};
        struct import_request request = {.name = "x",
                                         .source = rig_adapter(rig, 1),
                                         .progress = cancel_in_stage,
                                         .progress_context = &canceller,
                                         .cancel = &canceller.cancel};
        assert_refused(rig, rig_import(rig, request, NULL), ERR_CANCELLED, "cancelled");
        assert_nothing_kept(rig);
    }
}

/* As a trainer that saves over the file, once lorad has it open. */
static void rewrite_after_copy(void *path, enum import_stage stage, uint64_t done, uint64_t total)
{
    if (stage == IMPORT_DOWNLOAD && done == total)
        rig_flip_last_byte(path);
}

static void test_weights_that_change_while_they_are_copied_are_refused(void **state)
{
    struct rig *rig = *state;
    const char *folder = rig_adapter(rig, 1), *weights = rig_path(rig, folder, WEIGHTS);
    /* Written long ago, since a file's clock may not tick during the test. */
    assert_int_equal(utimensat(AT_FDCWD, weights, (struct timespec[2]){0}, 0), 0);
    struct import_request request = {.name = "x",
                                     .source = folder,
                                     .progress = rewrite_after_copy,
                                     .progress_context = (void *)weights};
    assert_refused(rig, rig_import(rig, request, NULL), ERR_CONFLICT, WEIGHTS " changed while");
    assert_nothing_kept(rig);
    assert_ok(rig, add_from(rig, folder, NULL));
}

static void test_warnings_and_ignored_keys_are_kept(void **state)
{
    struct rig *rig = *state;
    const char *folder = rig_adapter(rig, 1);
    rig_write(rig, folder, "adapter_config.json",
              "{\"peft_type\": \"LORA\", \"r\": 4, \"target_modules\": [\"q_proj\"], "
              "\"base_model_name_or_path\": \"other/model\", \"novelty\": true}");
    assert_false(add_from(rig, folder, NULL));
    assert_contains(rig->err.message, "novelty");
    struct import_request request = {
        .name = "x", .source = folder, .ignored_keys = (const char *[]){"novelty", NULL}};
    assert_ok(rig, rig_import(rig, request, NULL));

    rig->base.page.bytes *= 2; /* so that the stored files are opened again */
    rig_reopen(rig);
    assert_string_equal(rig_label(rig, "x"), "x@1");
    json_t *shown = catalog_show(rig->catalog, "x", &rig->err);
    json_t *version = json_array_get(json_object_get(shown, "versions"), 0);
    struct buffer warnings = {0};
    json_append(&warnings, json_object_get(version, "warnings"));
    assert_contains(warnings.data, "other/model");
    assert_int_equal(json_array_size(json_object_get(version, "files")), 2);
    buffer_free(&warnings);
    json_decref(shown);
}

struct crowd {
    struct catalog *catalog;
    const char *sources[4];
    atomic_int added, failed;
};

static void import_or_collect(void *context, size_t index)
{
    struct crowd *crowd = context;
    struct error err;
    struct import_result result;
    struct import_request request = {.name = "x", .source = crowd->sources[index % 4]};
    if (import_adapter(crowd->catalog, &request, &result, &err))
        crowd->added += result.added;
    else
        crowd->failed++;
    import_result_free(&result);
    json_decref(upkeep_gc(crowd->catalog, &err));
}

static void test_concurrent_imports_beside_gc_add_each_content_once(void **state)
{
    struct rig *rig = *state;
    struct crowd crowd = {.catalog = rig->catalog};
    for (unsigned i = 0; i < 4; i++)
        crowd.sources[i] = rig_adapter(rig, i);
    jobs_for_each(8, 24, import_or_collect, &crowd);
    assert_true(crowd.added == 4 && crowd.failed == 0);
    assert_string_equal(rig_label(rig, "x"), "x@4");
    assert_true(rig_is_clean(rig));
}

/* ---- Text */

static struct model_text text_of(struct rig *rig, const char *name)
{
    struct content *content = rig_version(rig, name);
    struct model_text text;
    assert_ok(rig, content_text(content, &text, &rig->err));
    content_release(content); /* The name still holds it. */
    return text;
}

static void test_copies_of_the_bases_text_files_cost_nothing(void **state)
{
    struct rig *rig = *state;
    const char *folder = rig_adapter(rig, 1);
    rig_write_tokenizer(rig, folder, 0, 1);
    rig_write(rig, folder, "generation_config.json", "{\"eos_token_id\": [2]}");
    rig_write(rig, folder, "tokenizer_config.json",
              "{\"chat_template\": \"base template\",\r\n \"eos_token\": \"<end>\"}");
    rig_add(rig, "copy", 1);
    rig_add(rig, "plain", 2);
    struct content *content = rig_version(rig, "copy");
    assert_false(content->own_text);
    content_release(content);
    assert_ptr_equal(text_of(rig, "copy").tokenizer, rig->tokenizer);
    assert_string_equal(rig_label(rig, "copy:1+plain:1"), "copy@1:1+plain@1:1");
}

static void test_an_own_tokenizer_is_shared_and_mixes_only_with_its_like(void **state)
{
    struct rig *rig = *state;
    rig_add(rig, "plain", 1);
    for (unsigned seed = 1; seed <= 2; seed++) {
        rig_write_tokenizer(rig, rig_adapter(rig, seed), 1, 0);
        rig_add(rig, seed == 1 ? "a" : "b", seed);
    }
    rig_reopen(rig);
    const struct tokenizer *own = text_of(rig, "a").tokenizer;
    uint32_t id = 0;
    assert_true(tokenizer_find(own, "a", 1, &id) && id == 1);
    assert_ptr_equal(text_of(rig, "b").tokenizer, own);
    assert_ptr_equal(text_of(rig, "plain").tokenizer, rig->tokenizer);
    assert_string_equal(rig_label(rig, "a:1+b:1"), "a@1:1+b@1:1");
    assert_refused(rig, *rig_label(rig, "b:1+plain:1"), ERR_INVALID, "different tokenizers");
}

static void test_a_new_template_or_end_token_is_a_new_version(void **state)
{
    struct rig *rig = *state;
    const char *folder = rig_adapter(rig, 1);
    rig_add(rig, "x", 1);
    rig_write(rig, folder, "chat_template.jinja", "own template");
    assert_int_equal(rig_add(rig, "x", 1).number, 2);
    rig_write(rig, folder, "generation_config.json", "{\"eos_token_id\": [3, 1]}");
    assert_int_equal(rig_add(rig, "x", 1).number, 3);

    struct model_text text = text_of(rig, "x");
    assert_int_equal(text.end_token_count, 3);
    assert_memory_equal(text.end_tokens, ((uint32_t[]){3, 1, 2}), 3 * sizeof(uint32_t));
    assert_int_equal(text_of(rig, "x@2").end_token_count, 1);

    json_t *messages = json_pack("[{s:s, s:s}]", "role", "user", "content", "a");
    struct buffer prompt = {0};
    assert_ok(rig, chat_render(text.chat, &(struct chat_input){.messages = messages}, &prompt,
                               &rig->err));
    assert_string_equal(prompt.data, "own template");
    buffer_free(&prompt);
    json_decref(messages);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        rig_test(test_one_adapter_however_it_is_given_is_one_version),
        cmocka_unit_test(test_only_files_that_affect_inference_are_wanted),
        rig_test(test_what_looks_like_a_path_never_goes_to_the_hub),
        rig_test(test_an_upload_is_recorded_under_its_source),
        rig_test(test_a_refusal_names_the_source_and_keeps_nothing),
        rig_test(test_a_dry_run_measures_and_keeps_nothing),
        rig_test(test_cancelling_in_any_stage_keeps_nothing),
        rig_test(test_weights_that_change_while_they_are_copied_are_refused),
        rig_test(test_warnings_and_ignored_keys_are_kept),
        rig_test(test_concurrent_imports_beside_gc_add_each_content_once),
        rig_test(test_copies_of_the_bases_text_files_cost_nothing),
        rig_test(test_an_own_tokenizer_is_shared_and_mixes_only_with_its_like),
        rig_test(test_a_new_template_or_end_token_is_a_new_version),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
