/* files.h - which of a source's files make up an adapter: PEFT's two, and those for its text and
 * head. */
#pragma once

#include "formats/peft/peft.h"

#define MAX_ADAPTER_FILES 24
#define WEIGHTS_FILE 1
#define FIRST_TEXT_FILE 2

struct adapter_files {
    const char *names[MAX_ADAPTER_FILES]; /* static, relative to the folder, in a fixed order */
    size_t count;
};

/* The files that affect inference: the config first, the weights second, then the tokenizer,
 * templates, generation settings and head's settings that it has. The rest is as for
 * peft_choose_weights. */
bool adapter_choose_files(const char *source, bool (*exists)(void *context, const char *name),
                          void *context, struct adapter_files *out, struct error *err);

/* The same for a local folder. It can read the config, so it takes a head's files only for an
 * adapter that has a head. */
bool adapter_choose_local_files(const char *source, const char *folder, struct adapter_files *out,
                                struct error *err);
