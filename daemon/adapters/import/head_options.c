/* head_options.c - stores an operator's labels as one more of the version's files.
 *
 * Whatever opens the version later then finds them. The file is there only if it changes something,
 * and has one spelling, so a manifest that repeats the labels brings back the very same files.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "adapters/import/state.h"
#include "base/files/file.h"
#include "formats/head/folder.h"
#include "formats/peft/peft.h"

static bool write_options(const char *path, const json_t *options, struct error *err)
{
    struct buffer text = {0};
    json_append(&text, options);
    bool ok = file_replace(path, text.data, text.length, err);
    buffer_free(&text);
    return ok;
}

bool import_offer_head_options(const struct import *import, struct error *err)
{
    if (!import->request->head_options)
        return true;
    enum task task = peft_folder_task(import->staged);
    if (task != TASK_CLASSIFY)
        return fail(err, ERR_INVALID,
                    "--labels and --multi-label are for a classifier, and this adapter %s",
                    task_description(task));
    char *path = path_join(import->staged, HEAD_OPTIONS_FILE);
    bool ok = write_options(path, import->request->head_options, err);
    free(path);
    return ok;
}

bool import_settle_head_options(struct import *import, struct error *err)
{
    if (!import->request->head_options)
        return true;
    const json_t *head = peft_summary(import->binding.peft)->head;
    char *path = path_join(import->staged, HEAD_OPTIONS_FILE);
    unlink(path);
    struct error ignored; /* Then the options are what makes it work. */
    json_t *without = head_read(import->staged, TASK_CLASSIFY,
                                json_array_size(json_field(head, "labels")), &ignored);
    json_t *options = head_options(head);
    bool ok = json_equal(head, without) ||
              (write_options(path, options, err) &&
               blob_read(path, NULL, NULL, file_list_add(&import->files, HEAD_OPTIONS_FILE), err));
    json_decref(options);
    json_decref(without);
    free(path);
    return ok;
}
