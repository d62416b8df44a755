/* folder.h - reads a head's description from the files that transformers and sentence-transformers
 * save beside an adapter. A setting that changes the output is used, or named in a refusal. */
#pragma once

#include "base/error.h"
#include "formats/head/head.h"

/* What an operator said of a classifier, {"labels": [...], "multi_label": true}. It overrules the
 * other files. Only an import writes it, into its own copy of the folder. */
#define HEAD_OPTIONS_FILE "head_options.json"

/* The others that it may read, ending with NULL. They say nothing about an adapter that generates.
 */
extern const char *const head_file_names[];

/* Whether sentence-transformers saved the folder with a Pooling module. */
bool head_has_pooling(const char *folder);

/* Refuses the name of a model's class, which may be NULL, if that attends in both directions. */
bool head_check_class(const json_t *name, struct error *err);

/* A new description, or NULL. `outputs` counts a classifier's scores or a vector's dimensions. */
json_t *head_read(const char *folder, enum task task, uint32_t outputs, struct error *err);

/* As a new object, the options that give a classifier this description's labels and activation. */
json_t *head_options(const json_t *description);
