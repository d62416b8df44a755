#include "api/dialects/unsupported.h"

#include <string.h>

static bool is_harmless(const json_t *value, const char *const *harmless)
{
    struct buffer text = {0};
    json_append(&text, value);
    while (*harmless && strcmp(*harmless, buffer_text(&text)) != 0)
        harmless++;
    buffer_free(&text);
    return *harmless != NULL;
}

bool unsupported_refuse(const json_t *object, const struct unsupported_field *fields,
                        struct error *err)
{
    for (; fields->name; fields++) {
        const char *name = fields->name, *first = fields->harmless[0];
        const json_t *value = json_field(object, name);
        if (value && !is_harmless(value, fields->harmless))
            return fail_field(err, name, "%s is not supported; leave it out%s%s", name,
                              first ? ", or send " : "", first ? first : "");
    }
    return true;
}
