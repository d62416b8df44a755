/* peft_files.c - finds an adapter's folder and its weights, for peft.h. */
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/memory.h"
#include "formats/peft.h"

static const char *const weight_files[] = {"adapter_model.safetensors", "adapter_model.bin"};

const char *peft_choose_weights(const char *source, bool (*exists)(void *context, const char *name),
                                void *context, struct error *err)
{
    if (!exists(context, PEFT_CONFIG_FILE)) {
        fail(err, ERR_INVALID, "%s has no " PEFT_CONFIG_FILE ": %s", source,
             exists(context, "config.json")
                 ? "it is a whole model; give the adapter as it was before merging"
                 : "give the folder that PEFT's save_pretrained wrote, which for a named "
                   "adapter or a checkpoint is a subfolder");
        return NULL;
    }
    for (size_t i = 0; i < COUNT_OF(weight_files); i++)
        if (exists(context, weight_files[i]))
            return weight_files[i];
    fail(err, ERR_INVALID, "%s has neither %s nor %s: copy the weights there too", source,
         weight_files[0], weight_files[1]);
    return NULL;
}

bool exists_in_folder(void *folder, const char *name)
{
    char *path = path_join(folder, name);
    bool found = path_exists(path);
    free(path);
    return found;
}

/* Links are left alone: in the hub's cache they lead out of the snapshot, to nameless blobs. */
char *peft_find_folder(const char *path, struct error *err)
{
    size_t length = strlen(path);
    if (path_is_file(path)) {
        const char *name = basename(path);
        if (strcmp(name, PEFT_CONFIG_FILE) != 0 && strcmp(name, weight_files[0]) != 0 &&
            strcmp(name, weight_files[1]) != 0) {
            fail(err, ERR_INVALID, "%s is not an adapter's folder, nor its %s or %s", path,
                 PEFT_CONFIG_FILE, weight_files[0]);
            return NULL;
        }
        length = name - path;
    } else if (!path_is_folder(path)) {
        fail(err, ERR_NOT_FOUND, "%s: no such file or folder", path);
        return NULL;
    }
    while (length > 1 && path[length - 1] == '/')
        length--;
    return length ? xmemdup(path, length) : xstrdup(".");
}
