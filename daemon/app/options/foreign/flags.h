/* flags.h - rewrites the command lines of vLLM and LoRAX as lorad's own.
 *
 * A foreign flag becomes an option, or a notice of why it is not needed, or, if ignoring it would
 * change answers, an error. docs/migrating.md lists them all.
 */
#pragma once

#include <stdbool.h>

#include "app/options/text_list.h"
#include "base/error.h"

/* `arguments` end with NULL. lorad's own options pass through to `native`, and LoRAX's variables
 * are added when the model is named in LoRAX's way. */
bool foreign_translate(char **arguments, struct text_list *native, struct text_list *notices,
                       struct error *err);

/* Whether "true" and "false" are values of this flag, which has its dashes. */
bool foreign_takes_truth(const char *name);
