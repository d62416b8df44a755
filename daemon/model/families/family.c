#include "model/families/family.h"

#include <string.h>

#include "base/buffer.h"
#include "base/memory.h"

static const struct family *const families[] = {
    // clang-format off
    &gemma3_family,
    &gemma4_family,
    &gemma4_unified_family,
    &gpt_oss_family,
    &granite_family,
    &granite_hybrid_family,
    &llama_family,
    &mistral_family,
    &ministral_family,
    &ministral3_family,
    &mixtral_family,
    &phi3_family,
    &qwen2_family,
    &qwen2_5_vl_family,
    &qwen3_family,
    &qwen3_5_family,
    &qwen3_5_moe_family,
    &qwen3_moe_family,
    &qwen3_vl_family,
    &smollm3_family,
    // clang-format on
};

static bool is_wrapper(const struct family *family, const char *name)
{
    return family->wrapper && strcmp(name, family->wrapper) == 0;
}

static bool wrapper_came_earlier(size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (is_wrapper(families[i], families[index]->wrapper))
            return true;
    return false;
}

static void list_names(struct buffer *list)
{
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        if (families[i]->wrapper && !wrapper_came_earlier(i))
            buffer_printf(list, "%s, ", families[i]->wrapper);
        buffer_printf(list, "%s%s", families[i]->name, i + 1 < COUNT_OF(families) ? ", " : "");
    }
}

const struct family *family_find(const char *name, const char *text_name, struct error *err)
{
    /* Some checkpoints repeat the wrapper's type in text_config. */
    bool takes_any = !text_name || strcmp(text_name, name) == 0, knows_wrapper = false;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const struct family *family = families[i];
        if (strcmp(name, family->name) == 0 ||
            (is_wrapper(family, name) && (takes_any || strcmp(text_name, family->name) == 0)))
            return family;
        knows_wrapper |= is_wrapper(family, name);
    }
    if (knows_wrapper) {
        fail(err, ERR_UNSUPPORTED, "text_config: model_type '%.40s' is not supported inside %s",
             text_name, name);
        return NULL;
    }
    struct buffer names = {0};
    list_names(&names);
    fail(err, ERR_UNSUPPORTED, "model_type '%.40s' is not supported; lorad runs %s", name,
         buffer_text(&names));
    buffer_free(&names);
    return NULL;
}
