#include "adapters/import/files.h"

#include <assert.h>
#include <string.h>

#include "base/memory.h"
#include "formats/head/folder.h"
#include "text/chat/chat.h"
#include "text/tokenizer/tokenizer.h"

static bool is_chosen(const struct adapter_files *files, const char *name)
{
    for (size_t i = 0; i < files->count; i++)
        if (strcmp(files->names[i], name) == 0)
            return true;
    return false;
}

static bool choose(const char *source, bool (*exists)(void *context, const char *name),
                   void *context, bool may_have_head, struct adapter_files *out, struct error *err)
{
    static const char *const generation_file_names[] = {"generation_config.json", NULL};
    const char *const *lists[] = {tokenizer_file_names, chat_file_names, generation_file_names,
                                  may_have_head ? head_file_names : NULL};
    const char *weights = peft_choose_weights(source, exists, context, err);
    *out = (struct adapter_files){{PEFT_CONFIG_FILE, weights}, weights ? FIRST_TEXT_FILE : 0};
    for (size_t i = 0; weights && i < COUNT_OF(lists) && lists[i]; i++)
        for (const char *const *name = lists[i]; *name; name++)
            if (!is_chosen(out, *name) && exists(context, *name)) {
                assert(out->count < MAX_ADAPTER_FILES);
                out->names[out->count++] = *name;
            }
    return weights != NULL;
}

bool adapter_choose_files(const char *source, bool (*exists)(void *context, const char *name),
                          void *context, struct adapter_files *out, struct error *err)
{
    return choose(source, exists, context, true, out, err);
}

bool adapter_choose_local_files(const char *source, const char *folder, struct adapter_files *out,
                                struct error *err)
{
    return choose(source, exists_in_folder, (void *)folder,
                  peft_folder_task(folder) != TASK_GENERATE, out, err);
}
