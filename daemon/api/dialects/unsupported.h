/* unsupported.h - refuses by name the fields that would change the answer and that lorad lacks. */
#pragma once

#include "base/json/json.h"

/* A list of these ends with a zeroed one. */
struct unsupported_field {
    const char *name;
    const char *harmless[3]; /* as compact JSON: the values that leave the feature off */
};

bool unsupported_refuse(const json_t *object, const struct unsupported_field *fields,
                        struct error *err);
