/* files.c - finds an adapter's folder and its weights, for peft.h. */
#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/files/file.h"
#include "base/files/other_formats.h"
#include "base/memory.h"
#include "formats/peft/peft.h"

static const char *const weight_files[] = {"adapter_model.safetensors", "adapter_model.bin"};

static const char *advice_for_source(bool (*exists)(void *context, const char *name), void *context)
{
    const struct other_format *format = other_formats;
    while (format->pattern && !exists(context, format->pattern))
        format++;
    return format->advice;
}

const char *peft_choose_weights(const char *source, bool (*exists)(void *context, const char *name),
                                void *context, struct error *err)
{
    bool has_config = exists(context, PEFT_CONFIG_FILE);
    for (size_t i = 0; has_config && i < COUNT_OF(weight_files); i++)
        if (exists(context, weight_files[i]))
            return weight_files[i];

    const char *advice = advice_for_source(exists, context);
    if (advice)
        fail(err, ERR_UNSUPPORTED, "%s: %s", source, advice);
    else if (has_config)
        fail(err, ERR_INVALID,
             "%s has neither %s nor %s: if PEFT saved the adapter, copy its weights there too",
             source, weight_files[0], weight_files[1]);
    else
        fail(err, ERR_INVALID, "%s has no " PEFT_CONFIG_FILE ": %s", source,
             exists(context, "config.json")
                 ? "it is a whole model; give the adapter as it was before merging"
                 : "give the folder that PEFT's save_pretrained wrote, which for a named "
                   "adapter or a checkpoint is a subfolder");
    return NULL;
}

static bool matches_in_folder(const char *folder, const char *pattern)
{
    DIR *listing = opendir(folder);
    if (!listing)
        return false;
    const struct dirent *entry = readdir(listing);
    while (entry && fnmatch(pattern, entry->d_name, 0) != 0)
        entry = readdir(listing);
    bool found = entry;
    closedir(listing);
    return found;
}

bool exists_in_folder(void *folder, const char *name)
{
    if (*name == '*')
        return matches_in_folder(folder, name);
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
        if (other_format_advice(name)) {
            fail(err, ERR_UNSUPPORTED, "%s: %s", path, other_format_advice(name));
            return NULL;
        }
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
