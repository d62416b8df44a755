#include "model/families/family.h"

#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

static const struct family *const families[] = {
    &llama_family, &mistral_family, &ministral_family, &mixtral_family,
    &qwen2_family, &qwen3_family,   &qwen3_moe_family,
};

const struct family *family_find(const char *name, struct error *err)
{
    for (size_t i = 0; i < COUNT_OF(families); i++)
        if (strcmp(name, families[i]->name) == 0)
            return families[i];
    struct buffer names = {0};
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const char *joint = i + 1 == COUNT_OF(families) ? " and " : ", ";
        buffer_printf(&names, "%s%s", i ? joint : "", families[i]->name);
    }
    fail(err, ERR_UNSUPPORTED, "model_type '%s' is not supported; lorad runs %s", name,
         buffer_text(&names));
    buffer_free(&names);
    return NULL;
}
