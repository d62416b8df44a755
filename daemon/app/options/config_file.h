/* config_file.h - the settings of --config, as flags that come before the command line's own.
 *
 * That is how vLLM reads the file. So it takes every flag that a command line does, loses to the
 * command line, and wins over the environment.
 */
#pragma once

#include <stdbool.h>

#include "app/options/text_list.h"
#include "base/error.h"

struct config_setting {
    char *place; /* the file and the line */
    struct text_list arguments;
};

struct config_file {
    struct text_list arguments; /* the whole command line, with the file's settings in it */
    struct config_setting *settings;
    size_t setting_count;
};

/* `arguments` end with NULL. Without --config or LORAD_CONFIG they are only copied. Call
 * config_file_free after a failure too. */
bool config_file_expand(char **arguments, struct config_file *out, struct text_list *notices,
                        struct error *err);
void config_file_free(struct config_file *config);
