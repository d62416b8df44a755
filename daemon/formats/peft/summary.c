/* summary.c - what the catalog and the operator learn of an adapter: summary and digest. */
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/memory.h"
#include "base/size.h"
#include "base/text/cstring.h"
#include "formats/peft/adapter.h"

static bool changes_more_than_factors(const struct peft_module *module)
{
    return module->b_bias || module->magnitude || module->bias || module->norm || module->row_count;
}

static bool is_changed(const struct peft_module *module)
{
    return module->rank || changes_more_than_factors(module);
}

static bool is_listed(const struct buffer *list, const char *name)
{
    for (const char *at = buffer_text(list); *at; at += *at == ',') {
        size_t length = strcspn(at, ",");
        if (length == strlen(name) && memcmp(at, name, length) == 0)
            return true;
        at += length;
    }
    return false;
}

/* Adds the module's last name if it is changed. */
static void list_target(const struct peft_adapter *adapter, uint32_t module, struct buffer *list)
{
    const char *path = adapter->selections[module].info.path, *dot = strrchr(path, '.');
    const char *name = dot ? dot + 1 : path;
    if (is_changed(&adapter->modules[module]) && !is_listed(list, name))
        buffer_printf(list, "%s%s", list->length ? "," : "", name);
}

static void list_site(const struct peft_adapter *adapter, enum site site, struct buffer *list)
{
    for (uint32_t module = MODULE_FIRST_LAYER; module < adapter->module_count; module++)
        if (adapter->model->specs[adapter->selections[module].info.spec].site == site)
            list_target(adapter, module, list);
}

static char *list_targets(const struct peft_adapter *adapter)
{
    struct buffer list = {0};
    buffer_append_text(&list, "");
    list_target(adapter, MODULE_EMBEDDING, &list);
    for (enum site site = 0; site < SITE_END; site++)
        list_site(adapter, site, &list);
    list_target(adapter, MODULE_FINAL_NORM, &list);
    list_target(adapter, MODULE_HEAD, &list);
    return buffer_take(&list);
}

static const char *why_unmixable(const struct peft_adapter *adapter)
{
    if (adapter->summary.head)
        return task_description(adapter->config.task);
    if (adapter->summary.vocab != adapter->model->shape.vocab)
        return "has its own vocabulary";
    for (uint32_t i = 0; i < adapter->module_count; i++) {
        const struct peft_module *module = &adapter->modules[i];
        if (module->magnitude)
            return "uses DoRA";
        if (module->norm)
            return "replaces a norm";
        if (module->row_count)
            return i == MODULE_HEAD ? "replaces rows of the head" : "replaces embedding rows";
    }
    return NULL;
}

static void warn(struct peft_summary *summary, const char *warning)
{
    summary->warnings[summary->warning_count++] = warning;
}

static bool is_zero(const struct tensor *tensor)
{
    return values_are_zero(tensor->data, tensor->dtype, tensor->count);
}

/* PEFT starts B at zero, or A on the embedding. */
static void warn_if_untrained(struct peft_adapter *adapter)
{
    bool does_more = false;
    for (uint32_t i = 0; i < adapter->module_count; i++) {
        const struct peft_module *module = &adapter->modules[i];
        if (module->rank && module->scale != 0 && !is_zero(module->b) && !is_zero(module->a))
            return;
        does_more |= changes_more_than_factors(module);
    }
    if (does_more && adapter->summary.largest_rank == 0)
        return;
    warn(&adapter->summary,
         xasprintf("every B matrix (or its A, or lora_alpha) is zero, so %s; was it saved before "
                   "training?",
                   does_more ? "only its other tensors have an effect"
                             : "the adapter does nothing"));
}

/* Returns whether they are all that it has. */
static bool note_idle_tensors(struct peft_adapter *adapter)
{
    struct peft_idle_tensors idle = peft_find_idle_tensors(&adapter->weights, adapter->model);
    bool has_more = idle.in_towers.count + idle.unused.count < adapter->weights.count;
    const char *rest = has_more ? "" : "; it has no others, so it answers as the base does";
    if (idle.in_towers.count)
        warn(&adapter->summary,
             xasprintf("left out %zu tensor%s outside the text model, such as %.200s, which can't "
                       "change a text answer%s",
                       idle.in_towers.count, plural(idle.in_towers.count), idle.in_towers.example,
                       idle.unused.count ? "" : rest));
    if (idle.unused.count)
        warn(&adapter->summary,
             xasprintf("left out %zu tensor%s for keys or values, such as %.200s, in layers that "
                       "read an earlier layer's instead%s",
                       idle.unused.count, plural(idle.unused.count), idle.unused.example, rest));
    return !has_more;
}

/* A model's name without its owner or folder, from an id, a path or a snapshot in the hub's cache.
 * The caller frees it. */
static char *short_name(const char *name)
{
    const char *cached = strstr(name, "models--");
    size_t end = cached ? cached - name + strcspn(cached, "/") : strlen(name);
    while (end > 0 && name[end - 1] == '/')
        end--;
    size_t start = end;
    while (start > 0 && name[start - 1] != '/' &&
           !(cached && start > 1 && name[start - 1] == '-' && name[start - 2] == '-'))
        start--;
    return xmemdup(name + start, end - start);
}

static void warn_if_other_base(struct peft_summary *summary, const char *base_name)
{
    if (!summary->declared_base || !base_name)
        return;
    char *declared = short_name(summary->declared_base), *served = short_name(base_name);
    if (strcasecmp(declared, served) != 0)
        warn(summary, xasprintf("base_model_name_or_path is '%.200s', but the base is '%s'; the "
                                "shapes fit, which is enough only if one is a copy or a quantized "
                                "twin of the other",
                                summary->declared_base, base_name));
    free(declared);
    free(served);
}

void peft_summarize(struct peft_adapter *adapter, const char *base_name)
{
    struct peft_summary *summary = &adapter->summary;
    for (uint32_t i = 0; i < adapter->module_count; i++) {
        const struct tensor *const *parts = adapter->parts[i].of;
        summary->largest_rank = MAX(summary->largest_rank, adapter->split[i].rank);
        summary->saves_weights |= parts[PART_WEIGHT] || parts[PART_ORIGINAL_WEIGHT] ||
                                  parts[PART_BIAS] || parts[PART_TOKEN_ROWS];
    }
    summary->task = adapter->config.task;
    summary->alpha = adapter->config.alpha;
    summary->declared_base = adapter->config.declared_base;
    summary->declared_revision = adapter->config.declared_revision;
    summary->targets = list_targets(adapter);
    summary->unmixable = why_unmixable(adapter);
    if (!note_idle_tensors(adapter))
        warn_if_untrained(adapter);
    warn_if_other_base(summary, base_name);
    if (adapter->config.overruled_keys.length)
        warn(summary, xasprintf("ignored as asked: %s", adapter->config.overruled_keys.data));
}

void peft_summary_free(struct peft_summary *summary)
{
    free((char *)summary->targets);
    json_decref(summary->head);
    for (size_t i = 0; i < summary->warning_count; i++)
        free((char *)summary->warnings[i]);
}

/* ---- The digest. Versions are named by it, so what goes in must never change. */

static void hash_number(struct hasher *hasher, uint32_t number)
{
    hasher_add(hasher, &number, sizeof number);
}

static void hash_values(struct hasher *hasher, const struct tensor *tensor, uint64_t first,
                        uint64_t count)
{
    hash_number(hasher, tensor->dtype);
    hasher_add(hasher, tensor_at(tensor, first), count * dtype_bytes(tensor->dtype));
}

static void hash_module(struct hasher *hasher, const struct peft_module *module)
{
    const uint32_t sizes[] = {module->inputs, module->outputs, module->rank, module->row_count};
    hasher_add(hasher, sizes, sizeof sizes);
    hasher_add(hasher, &module->scale, sizeof module->scale);
    const struct tensor *tensors[] = {module->a,         module->b,    module->b_bias,
                                      module->magnitude, module->bias, module->norm};
    for (size_t i = 0; i < COUNT_OF(tensors); i++) {
        hash_number(hasher, tensors[i] != NULL);
        if (tensors[i])
            hash_values(hasher, tensors[i], 0, tensors[i]->count);
    }
    for (uint32_t i = 0; i < module->row_count; i++) {
        const struct peft_row *row = &module->rows[i];
        uint64_t width = row->tensor->shape[1];
        hash_number(hasher, row->token);
        hash_values(hasher, row->tensor, row->index * width, width);
    }
}

struct digest peft_digest(const struct peft_adapter *adapter)
{
    struct hasher *hasher = hasher_new();
    /* Parts with factors of their own pack to another size than their joined module would. */
    const struct peft_module *modules =
        adapter->config.parts_apart ? adapter->split : adapter->modules;
    hash_number(hasher, adapter->summary.vocab);
    for (uint32_t i = 0; i < adapter->module_count; i++) {
        if (!is_changed(&modules[i]))
            continue;
        const char *path = adapter->selections[i].info.path;
        hasher_add(hasher, path, strlen(path) + 1);
        hash_module(hasher, &modules[i]);
    }
    char *head = json_dumps(adapter->summary.head, JSON_COMPACT | JSON_SORT_KEYS);
    if (head)
        hasher_add(hasher, head, strlen(head));
    free(head);
    return hasher_finish(hasher);
}
