#include "tests/unit/unit.h"

#include "tests/unit/catalog/rig.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "adapters/catalog/upkeep.h"
#include "adapters/store/blobs.h"
#include "base/files/file.h"
#include "base/log.h"
#include "base/memory.h"
#include "model/config/config.h"
#include "text/chat/chat.h"
#include "text/tokenizer/tokenizer.h"

#define HIDDEN 64
#define LAYERS 2

static const char *keep(struct rig *rig, char *text)
{
    rig->texts = xreallocarray(rig->texts, rig->text_count + 1, sizeof *rig->texts);
    return rig->texts[rig->text_count++] = text;
}

const char *rig_path(struct rig *rig, const char *folder, const char *name)
{
    return keep(rig, path_join(folder, name));
}

static void write_bytes(struct rig *rig, const char *folder, const char *name, const void *bytes,
                        size_t size_bytes)
{
    assert_ok(rig, folder_create(folder, &rig->err));
    int fd = open(rig_path(rig, folder, name), O_WRONLY | O_CREAT | O_TRUNC, 0666);
    assert_ok(rig, file_write_all(fd, name, bytes, size_bytes, &rig->err));
    close(fd);
}

void rig_write(struct rig *rig, const char *folder, const char *name, const char *text)
{
    write_bytes(rig, folder, name, text, strlen(text));
}

void rig_write_tokenizer(struct rig *rig, const char *folder, int a, int b)
{
    rig_write(rig, folder, "tokenizer.json",
              keep(rig, xasprintf("{\"added_tokens\": [], \"decoder\": {\"type\": \"ByteLevel\"},"
                                  "\"model\": {\"type\": \"BPE\", \"merges\": [], \"vocab\": "
                                  "{\"a\": %d, \"b\": %d, \"<end>\": 2, \"<stop>\": 3}}}",
                                  a, b)));
}

/* ---- The base */

static void make_base(struct rig *rig)
{
    const char *folder = rig_path(rig, rig->folder, "base");
    rig_write(rig, folder, "config.json",
              keep(rig, xasprintf("{\"model_type\": \"llama\", \"hidden_size\": %d, "
                                  "\"num_hidden_layers\": %d, \"vocab_size\": %d, "
                                  "\"intermediate_size\": 64, \"num_attention_heads\": 2}",
                                  HIDDEN, LAYERS, RIG_VOCAB)));
    rig_write(rig, folder, "generation_config.json", "{\"eos_token_id\": 2}");
    rig_write(rig, folder, "tokenizer_config.json",
              "{\"eos_token\": \"<end>\", \"chat_template\": \"base template\"}");
    rig_write_tokenizer(rig, folder, 0, 1);
    assert_ok(rig, model_config_read(folder, NULL, &rig->model, &rig->err));
    assert_ok(rig, tokenizer_load(folder, &rig->tokenizer, &rig->err));
    assert_ok(rig, chat_load(folder, NULL, &rig->chat, &rig->err));
    rig->base = (struct base_model){
        .served_name = "base",
        .source = "acme/base",
        .folder = folder,
        .fingerprint = digest_of("first", 5),
        .config = &rig->model,
        .page = {.dtype = DTYPE_F32, .tokens = 4, .bytes = RIG_PAGE_BYTES},
        .text = {rig->tokenizer, rig->chat, {2}, 1},
    };
}

void rig_open(struct rig *rig)
{
    assert_ok(rig, store_open(rig->state, &rig->store, &rig->err));
    assert_ok(rig, history_open(rig->store, &rig->history, &rig->err));
    assert_ok(rig, catalog_open(rig->store, &rig->base, rig->limits, rig->history, &rig->catalog,
                                &rig->err));
}

void rig_close(struct rig *rig)
{
    catalog_close(rig->catalog);
    history_close(rig->history);
    store_close(rig->store);
    rig->catalog = NULL;
    rig->history = NULL;
    rig->store = NULL;
}

void rig_reopen(struct rig *rig)
{
    rig_close(rig);
    rig_open(rig);
}

int rig_setup(void **state)
{
    struct rig *rig = xcalloc(1, sizeof *rig);
    *state = rig;
    const char *temporary = getenv("TMPDIR");
    rig->folder = path_join(temporary ? temporary : "/tmp", "lorad-catalog-XXXXXX");
    assert_non_null(mkdtemp(rig->folder));
    rig->state = path_join(rig->folder, "state");

    /* Whatever goes to the hub client fails there as ERR_UNAVAILABLE, without a connection. */
    setenv("HF_HUB_OFFLINE", "1", 1);
    setenv("HF_HOME", rig_path(rig, rig->folder, "hub"), 1);
    log_set_level(LEVEL_ERROR);
    make_base(rig);
    rig_open(rig);
    return 0;
}

int rig_teardown(void **state)
{
    struct rig *rig = *state;
    rig_close(rig);
    bool removed = folder_remove(rig->folder, &rig->err);
    chat_free(rig->chat);
    tokenizer_free(rig->tokenizer);
    for (size_t i = 0; i < rig->text_count; i++)
        free(rig->texts[i]);
    free(rig->texts);
    free(rig->state);
    free(rig->folder);
    free(rig);
    return !removed;
}

/* ---- Adapters */

static void add_factor(struct buffer *header, struct buffer *data, unsigned layer, char factor,
                       unsigned rank, unsigned *random)
{
    size_t start = data->length;
    for (unsigned i = 0; i < rank * HIDDEN; i++) {
        *random = *random * 1664525 + 1013904223;
        float value = (float)(*random >> 8) / (1 << 24) - 0.5f;
        buffer_append(data, &value, sizeof value);
    }
    buffer_printf(header,
                  "%c\"base_model.model.model.layers.%u.self_attn.q_proj.lora_%c.weight\": "
                  "{\"dtype\": \"F32\", \"shape\": [%u, %u], \"data_offsets\": [%zu, %zu]}",
                  start ? ',' : '{', layer, factor, factor == 'A' ? rank : HIDDEN,
                  factor == 'A' ? HIDDEN : rank, start, data->length);
}

const char *rig_adapter_of_rank(struct rig *rig, unsigned seed, unsigned rank)
{
    const char *folder = keep(rig, xasprintf("%s/adapter-%u-%u", rig->folder, seed, rank));
    if (path_is_folder(folder))
        return folder;
    rig_write(rig, folder, "adapter_config.json",
              keep(rig, xasprintf("{\"peft_type\": \"LORA\", \"r\": %u, \"lora_alpha\": 16, "
                                  "\"target_modules\": [\"q_proj\"]}",
                                  rank)));
    struct buffer header = {0}, data = {0}, file = {0};
    for (unsigned layer = 0; layer < rig->model.shape.layers; layer++) {
        add_factor(&header, &data, layer, 'A', rank, &seed);
        add_factor(&header, &data, layer, 'B', rank, &seed);
    }
    buffer_append_byte(&header, '}');
    uint64_t header_bytes = header.length;
    buffer_append(&file, &header_bytes, sizeof header_bytes);
    buffer_append(&file, header.data, header.length);
    buffer_append(&file, data.data, data.length);
    write_bytes(rig, folder, "adapter_model.safetensors", file.data, file.length);
    buffer_free(&header);
    buffer_free(&data);
    buffer_free(&file);
    return folder;
}

const char *rig_adapter(struct rig *rig, unsigned seed)
{
    return rig_adapter_of_rank(rig, seed, 4);
}

bool rig_import(struct rig *rig, struct import_request request, struct import_result *result)
{
    struct import_result whole;
    if (!import_adapter(rig->catalog, &request, &whole, &rig->err))
        return false;
    if (result) {
        *result = whole;
        result->details = result->warnings = NULL;
    }
    import_result_free(&whole);
    return true;
}

struct import_result rig_add(struct rig *rig, const char *name, unsigned seed)
{
    struct import_result result;
    struct import_request request = {.name = name, .source = rig_adapter(rig, seed)};
    assert_ok(rig, rig_import(rig, request, &result));
    return result;
}

const char *rig_label(struct rig *rig, const char *text)
{
    struct selection selection;
    if (!catalog_resolve(rig->catalog, text, NULL, &selection, &rig->err))
        return "";
    const char *label = keep(rig, xstrdup(selection.label));
    selection_free(&selection);
    return label;
}

struct content *rig_version(struct rig *rig, const char *text)
{
    struct selection selection;
    assert_ok(rig, catalog_find(rig->catalog, text, &selection, &rig->err));
    struct content *content = content_hold(selection.terms[0].content);
    selection_free(&selection);
    return content;
}

/* ---- The store's files */

size_t rig_file_count(struct rig *rig, const char *area)
{
    DIR *folder = opendir(rig_path(rig, rig->state, area));
    assert_non_null(folder);
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(folder));)
        count += entry->d_name[0] != '.';
    closedir(folder);
    return count;
}

const char *rig_weights_blob(struct rig *rig, unsigned seed)
{
    struct file_row file;
    const char *path = rig_path(rig, rig_adapter(rig, seed), "adapter_model.safetensors");
    assert_ok(rig, blob_read(path, NULL, NULL, &file, &rig->err));
    return keep(rig, store_path(rig->store, STORE_BLOBS, &file.blob));
}

const char *rig_packed_copy(struct rig *rig, const struct digest *digest)
{
    return keep(rig, store_path(rig->store, STORE_PACKED, digest));
}

void rig_flip_last_byte(const char *path)
{
    FILE *file = fopen(path, "r+b");
    assert_non_null(file);
    fseek(file, -1, SEEK_END);
    int byte = fgetc(file);
    fseek(file, -1, SEEK_END);
    fputc(byte ^ 1, file);
    assert_int_equal(fclose(file), 0);
}

bool rig_is_clean(struct rig *rig)
{
    json_t *report = upkeep_fsck(rig->catalog, &rig->err);
    assert_ok(rig, report);
    bool clean = json_is_true(json_object_get(report, "clean"));
    json_decref(report);
    return clean;
}
