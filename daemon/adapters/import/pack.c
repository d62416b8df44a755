/* pack.c - an import's passes over the weights. A trainer waits for them at every push, and none
 * needs another's result, so they run side by side. */
#include <stdlib.h>

#include "adapters/catalog/state.h"
#include "adapters/import/files.h"
#include "adapters/import/state.h"
#include "adapters/pack/copy.h"
#include "base/files/file.h"
#include "base/memory.h"
#include "base/os/jobs.h"
#include "base/size.h"
#include "formats/tensors/tensor.h"

/* For less, starting threads costs more than it gains. */
#define LEAST_SIDE_BY_SIDE_BYTES MIB

struct pass {
    bool (*run)(struct import *import, struct error *err);
    struct import *import;
    bool ok;
    struct error failure;
};

static void run_pass(void *passes, size_t index)
{
    struct pass *own = (struct pass *)passes + index;
    own->ok = own->run(own->import, &own->failure);
}

static bool run_all(struct import *import, struct pass *passes, size_t count, struct error *err)
{
    for (size_t i = 0; i < count; i++)
        passes[i].import = import;
    jobs_for_each(import->file_bytes < LEAST_SIDE_BY_SIDE_BYTES ? 1 : count, count, run_pass,
                  passes);
    for (size_t i = 0; i < count; i++)
        if (!passes[i].ok) {
            *err = passes[i].failure;
            return false;
        }
    return true;
}

static char *weights_path(const struct import *import)
{
    return path_join(import->staged, import->files.items[WEIGHTS_FILE].name);
}

/* This is the longest pass, so it spares the copy that a read would make. */
static bool hash_weights(struct import *import, struct error *err)
{
    char *path = weights_path(import);
    struct tensor_file file;
    bool ok = tensor_file_map(path, &file, err);
    if (ok)
        import->files.items[WEIGHTS_FILE].blob = digest_of(file.mapping, file.mapping_bytes);
    tensor_file_close(&file);
    free(path);
    return ok;
}

static bool sync_weights(struct import *import, struct error *err)
{
    char *path = weights_path(import);
    bool ok = import->request->dry_run || blob_sync(path, err);
    free(path);
    return ok;
}

/* A manifest may come from a catalog of schema 1, whose digests leave added_tokens.json out. */
static void keep_expected_digest(struct binding *binding, const struct digest *expected)
{
    struct text_digests text = binding->row.text;
    if (!expected || digest_equal(&text.tokenizer, &binding->tokenizer_file))
        return;
    text.tokenizer = binding->tokenizer_file;
    struct digest digest = import_plain_digest(binding->peft, &text);
    if (digest_equal(&digest, expected))
        binding->row.text = text;
}

static bool digest_content(struct import *import, struct error *err)
{
    (void)err;
    struct binding *binding = &import->binding;
    keep_expected_digest(binding, import->request->expected_digest);
    binding->row.digest = import->plain_digest =
        import_plain_digest(binding->peft, &binding->row.text);
    return true;
}

static bool write_packed(struct import *import, struct error *err)
{
    struct content_table *contents = &import->catalog->contents;
    if (!binding_pack(contents, &import->binding, err))
        return false;
    if (import->request->dry_run || import->in_memory)
        return true;
    import->packed = path_join(import->staged, STORE_PACKED);
    import->packed_bytes = copy_file_bytes(&import->binding);
    return copy_write_unnamed(contents, &import->binding, import->packed, err);
}

bool import_pack(struct import *import, struct error *err)
{
    uint64_t total_bytes = import->binding.used_bytes;
    struct pass passes[] = {{.run = write_packed},
                            {.run = digest_content},
                            {.run = hash_weights},
                            {.run = sync_weights}};
    return import_advance(import, IMPORT_PACK, 0, total_bytes, err) &&
           run_all(import, passes, COUNT_OF(passes), err) &&
           (!import->packed || copy_name(import->packed, &import->binding.row.digest, err)) &&
           import_advance(import, IMPORT_PACK, total_bytes, total_bytes, err);
}
