/* yaml_file.h - a YAML file of settings as JSON, through libyaml.
 *
 * Values have the types that PyYAML gives them, so `on` is true and 8_192 a number. What it would
 * read as a date, or in another base than ten, stays text.
 */
#pragma once

#include "base/json/json.h"

#define YAML_MAX_BYTES (1 << 20) /* of the file, and of its values with aliases written out */

struct yaml_file {
    json_t *settings; /* an object; of a key that is given twice it has the last value */
    json_t *lines;    /* for each of its keys, an array of the lines that give it */
};

/* Call yaml_file_free after a failure too. */
bool yaml_file_read(const char *path, struct yaml_file *out, struct error *err);
void yaml_file_free(struct yaml_file *file);
