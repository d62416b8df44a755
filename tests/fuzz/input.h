/* input.h - what every fuzz target gets: an input cut into named parts, and a folder to use.
 *
 * A part starts with a line "@@NAME" and runs to the newline before the next one. So one input can
 * be a folder of files, and a finding can be read and edited as text.
 */
#pragma once

#include <stdint.h>

#include "base/error.h"
#include "base/json/json.h"
#include "text/unicode.h"

#define MAX_PARTS 32

struct input {
    struct input_part {
        char *name;
        struct buffer bytes;
    } parts[MAX_PARTS];
    size_t count;
};

/* Each target defines it. */
void fuzz(const struct input *input);

struct input input_split(const uint8_t *bytes, size_t size_bytes);
void input_free(struct input *input);

/* The first part of that name. Its data is NULL if there is none, and else ends with a NUL. */
struct span input_part(const struct input *input, const char *name);

/* NULL if the part is missing or is not JSON. */
json_t *input_json(const struct input *input, const char *name);

/* A path in the run's folder, which run.py fills and removes. The caller frees it. */
char *run_path(const char *name);

/* A folder for the input's files. */
const char *scratch_folder(void);

/* Writes a file there or, for NULL data, removes it. */
void scratch_put(const char *name, struct span bytes);

/* The same for each of the names, which end with NULL, and the part that has it. */
void scratch_put_parts(const struct input *input, const char *const *names);

/* Ends the run, as a finding, when a header's promise is broken. */
#define require(condition) ((condition) ? (void)0 : broken_promise(#condition, __FILE__, __LINE__))
_Noreturn void broken_promise(const char *condition, const char *file, int line);

/* Returns `ok`. A failure has to say what it is and why, in an error that was zeroed. */
bool explained(bool ok, const struct error *err);
